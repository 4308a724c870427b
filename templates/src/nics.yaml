- name: eth0
  bridge: ${PROXMOX_BRIDGE:=vmbr0}
  # The decimal point keeps YAML from reading 010 as octal.
  tag: ${PROXMOX_VLAN:=0}.0
  #include addressing.yaml
