- name: eth0
  bridge: ${PROXMOX_BRIDGE:=vmbr0}
  tag: ${PROXMOX_VLAN:=0}
  #include addressing.yaml
