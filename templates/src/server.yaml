endpoint: "${PROXMOX_URL}"
secretRef:
  name: "${CLUSTER_NAME}-proxmox"
tls:
  fingerprints: [${PROXMOX_FINGERPRINT:= }]
