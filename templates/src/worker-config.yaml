apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  template:
    spec:
      #include format.yaml
      joinConfiguration:
        #include node-registration.yaml
      files:
        #include install-file.yaml
      preKubeadmCommands:
        #include install-command.yaml
