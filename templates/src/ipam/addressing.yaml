ipv4:
  fromPool:
    #include pool-kind.yaml
    name: "${IP_POOL_NAME}"
nameServers: [${NAME_SERVERS}]
