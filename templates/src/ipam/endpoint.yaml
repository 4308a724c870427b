controlPlaneEndpoint:
  port: ${CONTROLPLANE_PORT:=6443}.0
controlPlaneEndpointFromPool:
  #include pool-kind.yaml
  name: "${CONTROLPLANE_POOL_NAME:=${IP_POOL_NAME}}"
