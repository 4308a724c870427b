apiVersion: controlplane.cluster.x-k8s.io/v1alpha3
kind: TalosControlPlane
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT}
  version: "${KUBERNETES_VERSION}"
  infrastructureTemplate:
    apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
    kind: ProxmoxMachineTemplate
    namespace: "${NAMESPACE}"
    name: "${CLUSTER_NAME}-control-plane"
  controlPlaneConfig:
    controlplane:
      generateType: controlplane
      #include config.yaml
        - |
          machine:
            network:
              interfaces:
                - interface: eth0
                  dhcp: true
                  vip:
                    ip: "${CONTROLPLANE_HOST}"
            features:
              kubernetesTalosAPIAccess:
                enabled: true
                allowedRoles: ["os:reader"]
                allowedKubernetesNamespaces: [kube-system]
          cluster:
            controlPlane:
              localAPIServerPort: ${CONTROLPLANE_PORT:=6443}.0
            externalCloudProvider:
              enabled: true
              manifests:
                - ${TALOS_CCM_URL:=https://raw.githubusercontent.com/siderolabs/talos-cloud-controller-manager/v1.12.0/docs/deploy/cloud-controller-manager.yml}
