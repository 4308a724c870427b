#include format.yaml
initConfiguration:
  localAPIEndpoint:
    bindPort: ${CONTROLPLANE_PORT:=6443}
  #include node-registration.yaml
joinConfiguration:
  controlPlane:
    localAPIEndpoint:
      bindPort: ${CONTROLPLANE_PORT:=6443}
  #include node-registration.yaml
files:
  #include install-file.yaml
  - path: /etc/kubernetes/manifests/kube-vip.yaml
    permissions: "0644"
    content: |
      #include kube-vip.yaml
  - path: /etc/kube-vip.hosts
    permissions: "0644"
    content: |
      127.0.0.1 localhost kubernetes
preKubeadmCommands:
  #include install-command.yaml
  #include super-admin.yaml
