ipv4:
  address: dhcp
