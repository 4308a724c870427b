kind: KubeadmConfigTemplate
