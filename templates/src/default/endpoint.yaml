controlPlaneEndpoint:
  port: ${CONTROLPLANE_PORT:=6443}.0
controlPlaneEndpointFromPool:
  #include pool-reference.yaml
