apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: production
spec:
  clusterNetwork:
    pods: {cidrBlocks: [10.244.0.0/16]}
  topology:
    classRef: {name: capve}
    version: v1.36.3
    variables:
      - name: serverRef
        value:
          endpoint: https://pve1.example:8006
          fallbackEndpoints: [https://pve2.example:8006, https://pve3.example:8006]
          secretRef: {name: proxmox}
      - name: failureDomains
        value:
          - {name: rack-a, nodes: [pve1]}
          - {name: rack-b, nodes: [pve2]}
          - {name: rack-c, nodes: [pve3]}
      - {name: prepareImage, value: true}
      - name: image
        value:
          url: https://images.example/cloud-amd64.img
          checksum: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
      - name: controlPlaneEndpoint
        value:
          fromPool: {apiGroup: ipam.cluster.x-k8s.io, kind: InClusterIPPool, name: vlan-20}
      - name: networkDevices
        value:
          - name: eth0
            tag: 20
            nameServers: [192.0.2.53]
            ipv4:
              fromPool: {apiGroup: ipam.cluster.x-k8s.io, kind: InClusterIPPool, name: vlan-20}
      - name: options
        value: {tags: [production]}
      - name: hardware
        value: {cpu: 4, memory: 8Gi, disk: 50G}
    controlPlane:
      replicas: 3
    workers:
      machineDeployments:
        - class: worker
          name: general
          replicas: 3
        - class: worker
          name: storage
          replicas: 2
          # A replacement would start with an empty disk, so a person decides on that.
          healthCheck: {enabled: false}
          variables:
            overrides:
              - name: hardware
                value: {cpu: 8, memory: 32Gi, disk: 50G}
              - name: disks
                value:
                  - {name: data, size: 200G, mountPoint: /var/lib/longhorn}
