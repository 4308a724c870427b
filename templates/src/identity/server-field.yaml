identityRef:
  name: "${PROXMOX_IDENTITY}"
