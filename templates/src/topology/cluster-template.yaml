apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  #include cluster-network.yaml
  topology:
    classRef:
      name: capve
    version: "${KUBERNETES_VERSION}"
    variables:
      #include server-variable.yaml
      - name: controlPlaneEndpoint
        value:
          host: "${CONTROLPLANE_HOST}"
          port: ${CONTROLPLANE_PORT:=6443}.0
      - name: image
        value:
          #include image.yaml
      - {name: prepareImage, value: true}
      - name: networkDevices
        value:
          #include nics.yaml
      - name: sshAuthorizedKeys
        value: [${SSH_AUTHORIZED_KEY:= }]
      - name: hardware
        value:
          #include worker-hardware.yaml
      - {name: httpProxy, value: "${NODE_HTTP_PROXY:= }"}
      - {name: noProxy, value: "${NODE_NO_PROXY:= }"}
      - {name: registryMirror, value: "${REGISTRY_MIRROR:= }"}
      - {name: kubernetesBinariesURL, value: "${KUBERNETES_BINARIES_URL:=https://dl.k8s.io/release}"}
      - {name: kubeVipImage, value: "${KUBE_VIP_IMAGE:=ghcr.io/kube-vip/kube-vip:v1.2.3}"}
      - name: cniURL
        value: "${CNI_URL:=https://raw.githubusercontent.com/flannel-io/flannel/v0.28.11/Documentation/kube-flannel.yml}"
    controlPlane:
      replicas: ${CONTROL_PLANE_MACHINE_COUNT}
      variables:
        overrides:
          - name: hardware
            value:
              #include control-plane-hardware.yaml
    workers:
      machineDeployments:
        - class: worker
          name: md-0
          replicas: ${WORKER_MACHINE_COUNT}
#include credentials.yaml
