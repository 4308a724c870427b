apiGroup: ${IP_POOL_GROUP:=ipam.cluster.x-k8s.io}
kind: ${IP_POOL_KIND:=InClusterIPPool}
