#include format.yaml
initConfiguration:
  localAPIEndpoint:
    bindPort: ${CONTROLPLANE_PORT:=6443}.0
  #include node-registration.yaml
joinConfiguration:
  controlPlane:
    localAPIEndpoint:
      bindPort: ${CONTROLPLANE_PORT:=6443}.0
  #include node-registration.yaml
files:
  #include common-files.yaml
  #include install-file.yaml
  - path: /etc/kubernetes/manifests/kube-vip.yaml
    permissions: "0644"
    content: |
      #include kube-vip.yaml
  - path: /etc/kube-vip.hosts
    permissions: "0644"
    content: |
      127.0.0.1 localhost kubernetes
  - path: /etc/capve/install-cni.sh
    permissions: "0755"
    content: |
      #include install-cni.sh
  - path: /etc/capve/set-node-ip.sh
    permissions: "0755"
    content: |
      #include set-node-ip.sh
  - path: /etc/systemd/system/kubelet.service.d/20-node-ip.conf
    permissions: "0644"
    content: |
      [Service]
      ExecStartPre=/etc/capve/set-node-ip.sh {{ ds.meta_data.control_plane_host }} /var/lib/kubelet/kubeadm-flags.env
preKubeadmCommands:
  #include install-command.yaml
  #include super-admin.yaml
postKubeadmCommands:
  - test -f /run/cluster-api/bootstrap-success.complete && /etc/capve/install-cni.sh
