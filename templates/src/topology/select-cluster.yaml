apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxClusterTemplate
matchResources: {infrastructureCluster: true}
