image:
  url: "${IMAGE_URL}"
  checksum: "${IMAGE_CHECKSUM}"
cloudInit:
  user:
    ssh_authorized_keys: [${SSH_AUTHORIZED_KEY:= }]
hardware:
  networkDevice:
    bridge: ${PROXMOX_BRIDGE:=vmbr0}
