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
    #include control-plane-kind.yaml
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
  #include endpoint.yaml
  serverRef:
    endpoint: "${PROXMOX_URL}"
    secretRef:
      name: "${CLUSTER_NAME}-proxmox"
    tls:
      fingerprints: [${PROXMOX_FINGERPRINT:= }]
---
#include control-plane.yaml
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  template:
    spec:
      #include machine.yaml
      hardware:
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
          #include worker-config-kind.yaml
          name: "${CLUSTER_NAME}-md-0"
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: ProxmoxMachineTemplate
        name: "${CLUSTER_NAME}-md-0"
---
#include worker-config.yaml
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  template:
    spec:
      #include machine.yaml
      hardware:
        cpu: ${WORKER_CPU:=2}
        memory: ${WORKER_MEMORY:=4096}
        disk: "${WORKER_DISK:=50G}"
