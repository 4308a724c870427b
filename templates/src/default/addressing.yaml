ipv4:
  fromPool:
    #include pool-reference.yaml
nameServers: [${NAME_SERVERS}]
