apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxMachineTemplate
matchResources:
  controlPlane: true
  machineDeploymentClass: {names: [worker]}
