apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  clusterNetwork:
    pods:
      cidrBlocks: ["${POD_CIDR:=10.244.0.0/16}"]
    services:
      cidrBlocks: ["${SERVICE_CIDR:=10.96.0.0/12}"]
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: ProxmoxCluster
    name: "${CLUSTER_NAME}"
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: "${CLUSTER_NAME}-control-plane"
---
apiVersion: v1
kind: Secret
metadata:
  name: "${CLUSTER_NAME}-proxmox"
  labels:
    # Has the Secret deleted with the cluster.
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
stringData:
  PROXMOX_TOKENID: "${PROXMOX_TOKENID}"
  PROXMOX_SECRET: "${PROXMOX_SECRET}"
data:
  ca.crt: ${PROXMOX_CA_BASE64:=""}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxCluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  controlPlaneEndpoint:
    host: "${CONTROLPLANE_HOST}"
    port: ${CONTROLPLANE_PORT:=6443}
  serverRef:
    endpoint: "${PROXMOX_URL}"
    secretRef:
      name: "${CLUSTER_NAME}-proxmox"
    tls:
      fingerprints: [${PROXMOX_FINGERPRINT:= }]
---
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
        content: |
          #include kube-vip.yaml
      - path: /etc/kube-vip.hosts
        content: |
          127.0.0.1 localhost kubernetes
    preKubeadmCommands:
      #include install-command.yaml
      # `kubeadm init` gives admin.conf its rights through the address that kube-vip is yet to
      # bring up. Only the first machine has super-admin.conf, which needs no such step.
      - >-
        if [ -f /run/kubeadm/kubeadm.yaml ]; then
        sed -i 's|path: /etc/kubernetes/admin.conf|path: /etc/kubernetes/super-admin.conf|'
        /etc/kubernetes/manifests/kube-vip.yaml; fi
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  template:
    spec:
      #include machine.yaml
        cpu: ${CONTROL_PLANE_CPU:=2}
        memory: ${CONTROL_PLANE_MEMORY:=4096}
        disk: "${CONTROL_PLANE_DISK:=50G}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  clusterName: "${CLUSTER_NAME}"
  replicas: ${WORKER_MACHINE_COUNT}
  selector:
    matchLabels: {}
  template:
    spec:
      clusterName: "${CLUSTER_NAME}"
      version: "${KUBERNETES_VERSION}"
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfigTemplate
          name: "${CLUSTER_NAME}-md-0"
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: ProxmoxMachineTemplate
        name: "${CLUSTER_NAME}-md-0"
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  template:
    spec:
      joinConfiguration:
        #include node-registration.yaml
      files:
        #include install-file.yaml
      preKubeadmCommands:
        #include install-command.yaml
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  template:
    spec:
      #include machine.yaml
        cpu: ${WORKER_CPU:=2}
        memory: ${WORKER_MEMORY:=4096}
        disk: "${WORKER_DISK:=50G}"
