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
