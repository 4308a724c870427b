- name: identityRef
  value:
    name: "${PROXMOX_IDENTITY}"
