apiGroup: ipam.cluster.x-k8s.io
kind: GlobalInClusterIPPool
name: "capve-${IP_RANGE}"
