# The pool is global and named for its range, so that clusters with the same range share it. Two pools
# would give out each address twice.
apiVersion: ipam.cluster.x-k8s.io/v1alpha2
kind: GlobalInClusterIPPool
metadata:
  name: "capve-${IP_RANGE}"
spec:
  addresses: ["${IP_RANGE}"]
  prefix: ${IP_PREFIX:=24}.0
  gateway: "${IP_GATEWAY}"
---
