controlPlaneEndpoint:
  host: "${CONTROLPLANE_HOST}"
  port: ${CONTROLPLANE_PORT:=6443}.0
