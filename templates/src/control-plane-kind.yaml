kind: KubeadmControlPlane
