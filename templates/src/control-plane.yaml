apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT}
  version: "${KUBERNETES_VERSION}"
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: ProxmoxMachineTemplate
        name: "${CLUSTER_NAME}-control-plane"
  kubeadmConfigSpec:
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
