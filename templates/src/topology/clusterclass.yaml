apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: capve
spec:
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
      kind: ProxmoxClusterTemplate
      name: capve
  controlPlane:
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      name: capve
    machineInfrastructure:
      templateRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
        kind: ProxmoxMachineTemplate
        name: capve
  workers:
    machineDeployments:
      - class: worker
        bootstrap:
          templateRef:
            apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
            kind: KubeadmConfigTemplate
            name: capve
        infrastructure:
          templateRef:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ProxmoxMachineTemplate
            name: capve
  # Each sets the field of its name, in the ProxmoxCluster or in each ProxmoxMachine.
  variables:
    - name: serverRef
      required: true
      schema:
        openAPIV3Schema:
          #schema ProxmoxCluster serverRef
    - name: controlPlaneEndpoint
      required: true
      schema:
        openAPIV3Schema:
          description: A spare address on the VMs' network.
          type: object
          required: [host]
          properties:
            host:
              minLength: 1
              #schema ProxmoxCluster controlPlaneEndpoint.host
            port: {type: integer, minimum: 1, maximum: 65535, default: 6443}
    - name: failureDomains
      required: false
      schema:
        openAPIV3Schema:
          #schema ProxmoxCluster failureDomains
    - name: diskStorage
      required: false
      schema:
        openAPIV3Schema:
          #schema ProxmoxCluster diskStorage
    - name: image
      required: true
      schema:
        openAPIV3Schema:
          #schema ProxmoxMachine image
    - name: instanceType
      required: false
      schema:
        openAPIV3Schema:
          #schema ProxmoxMachine instanceType
    - name: hardware
      required: false
      schema:
        openAPIV3Schema:
          #schema ProxmoxMachine hardware
    - name: networkDevices
      required: false
      schema:
        openAPIV3Schema:
          #schema ProxmoxMachine networkDevices
    - name: placement
      required: false
      schema:
        openAPIV3Schema:
          #schema ProxmoxMachine placement
    - name: sshAuthorizedKeys
      required: false
      schema:
        openAPIV3Schema:
          #schema ProxmoxMachine sshAuthorizedKeys
  patches:
    - name: serverRef
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/serverRef, valueFrom: {variable: serverRef}}
    - name: controlPlaneEndpoint
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/controlPlaneEndpoint, valueFrom: {variable: controlPlaneEndpoint}}
    - name: failureDomains
      enabledIf: "{{ if .failureDomains }}true{{ end }}"
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/failureDomains, valueFrom: {variable: failureDomains}}
    - name: diskStorage
      enabledIf: "{{ if .diskStorage }}true{{ end }}"
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/diskStorage, valueFrom: {variable: diskStorage}}
    - name: image
      definitions:
        - selector:
            #include select-machines.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/image, valueFrom: {variable: image}}
    - name: instanceType
      enabledIf: "{{ if .instanceType }}true{{ end }}"
      definitions:
        - selector:
            #include select-machines.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/instanceType, valueFrom: {variable: instanceType}}
    - name: hardware
      enabledIf: "{{ if .hardware }}true{{ end }}"
      definitions:
        - selector:
            #include select-machines.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/hardware, valueFrom: {variable: hardware}}
    - name: networkDevices
      enabledIf: "{{ if .networkDevices }}true{{ end }}"
      definitions:
        - selector:
            #include select-machines.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/networkDevices, valueFrom: {variable: networkDevices}}
    - name: placement
      enabledIf: "{{ if .placement }}true{{ end }}"
      definitions:
        - selector:
            #include select-machines.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/placement, valueFrom: {variable: placement}}
    - name: sshAuthorizedKeys
      enabledIf: "{{ if .sshAuthorizedKeys }}true{{ end }}"
      definitions:
        - selector:
            #include select-machines.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/sshAuthorizedKeys, valueFrom: {variable: sshAuthorizedKeys}}
    - name: apiServerPort
      definitions:
        - selector:
            apiVersion: controlplane.cluster.x-k8s.io/v1beta2
            kind: KubeadmControlPlaneTemplate
            matchResources: {controlPlane: true}
          jsonPatches:
            - op: replace
              path: /spec/template/spec/kubeadmConfigSpec/initConfiguration/localAPIEndpoint/bindPort
              valueFrom: {variable: controlPlaneEndpoint.port}
            - op: replace
              path: /spec/template/spec/kubeadmConfigSpec/joinConfiguration/controlPlane/localAPIEndpoint/bindPort
              valueFrom: {variable: controlPlaneEndpoint.port}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxClusterTemplate
metadata:
  name: capve
spec:
  template:
    spec:
      serverRef:
        endpoint: https://set-by-a-variable.invalid
        secretRef: {name: set-by-a-variable}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ProxmoxMachineTemplate
metadata:
  name: capve
spec:
  template:
    spec:
      image:
        url: https://set-by-a-variable.invalid/image.qcow2
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: capve
spec:
  template:
    spec:
      kubeadmConfigSpec:
        #include control-plane-kubeadm.yaml
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: capve
spec:
  template:
    spec:
      #include worker-kubeadm.yaml
