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
      name: capve-2
    healthCheck:
      #include health-check.yaml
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
            name: capve-2
        healthCheck:
          #include health-check.yaml
        infrastructure:
          templateRef:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ProxmoxMachineTemplate
            name: capve
  variables:
    # Each of these sets the field of its name in the ProxmoxCluster, which needs one of the first two.
    #include variable.yaml ProxmoxCluster serverRef false
    #include variable.yaml ProxmoxCluster identityRef false
    #include variable.yaml ProxmoxCluster failureDomains false
    #include variable.yaml ProxmoxCluster failureDomainPerNode false
    #include variable.yaml ProxmoxCluster region false
    #include variable.yaml ProxmoxCluster nodeMetadata false
    #include variable.yaml ProxmoxCluster pool false
    #include variable.yaml ProxmoxCluster scheduling false
    #include variable.yaml ProxmoxCluster diskStorage false
    #include variable.yaml ProxmoxCluster imageStorage false
    #include variable.yaml ProxmoxCluster seedStorage false
    - name: abandonAfter
      required: false
      schema:
        openAPIV3Schema:
          default: 5m
          #schema ProxmoxCluster abandonAfter
    - name: controlPlaneEndpoint
      required: true
      schema:
        openAPIV3Schema:
          description: A spare address on the VMs' network, or the pool to take one from.
          type: object
          x-kubernetes-validations:
            - {rule: has(self.host) != has(self.fromPool), message: needs either host or fromPool}
          properties:
            host:
              minLength: 1
              #schema ProxmoxCluster controlPlaneEndpoint.host
            fromPool:
              #schema ProxmoxCluster controlPlaneEndpointFromPool
            port: {type: integer, minimum: 1, maximum: 65535, default: 6443}
    # Each of these sets the field of its name in the ProxmoxMachines.
    #include variable.yaml ProxmoxMachine image true
    #include variable.yaml ProxmoxMachine instanceType false
    #include variable.yaml ProxmoxMachine hardware false
    #include variable.yaml ProxmoxMachine disks false
    #include variable.yaml ProxmoxMachine networkDevices false
    #include variable.yaml ProxmoxMachine placement false
    #include variable.yaml ProxmoxMachine highAvailability false
    #include variable.yaml ProxmoxMachine options false
    #include variable.yaml ProxmoxMachine cloudInit false
    #include variable.yaml ProxmoxMachine sshAuthorizedKeys false
    # These are for the guests.
    - name: prepareImage
      required: false
      schema:
        openAPIV3Schema:
          description: Whether Kubernetes is installed once for each version, in a builder VM, and not at each first boot.
          type: boolean
    - name: httpProxy
      required: false
      schema:
        openAPIV3Schema:
          description: The URL of the HTTP proxy for packages, programs and container images.
          type: string
          default: ""
          maxLength: 2048
          pattern: '^ *((https?://)?([^\s/]+@)?[\[\]a-zA-Z0-9._:-]+/?)? *$'
    - name: noProxy
      required: false
      schema:
        openAPIV3Schema:
          description: Further hosts and networks to reach without the proxy, separated by commas.
          type: string
          default: ""
          maxLength: 2048
          pattern: '^[\[\]a-zA-Z0-9.*_:/, -]*$'
    - name: registryMirror
      required: false
      schema:
        openAPIV3Schema:
          description: The URL of the mirror that containerd tries first for every registry.
          type: string
          default: ""
          maxLength: 2048
          pattern: '^ *((https?://)?[\[\]a-zA-Z0-9._:-]+(/[a-zA-Z0-9._/-]*)?)? *$'
    - name: kubernetesBinariesURL
      required: false
      schema:
        openAPIV3Schema:
          description: The URL beneath which <version>/bin/linux/<arch>/kubeadm and its .sha256 are.
          type: string
          default: "https://dl.k8s.io/release"
          maxLength: 2048
          pattern: '^ *(https?|file)://\S+ *$'
    - name: cniURL
      required: false
      schema:
        openAPIV3Schema:
          description: The URL of the manifest of a new cluster's network add-on, or the word none.
          type: string
          default: "https://raw.githubusercontent.com/flannel-io/flannel/v0.28.11/Documentation/kube-flannel.yml"
          maxLength: 2048
          pattern: '^ *((https?|file)://\S+|[Nn][Oo][Nn][Ee]) *$'
    - name: kubeVipImage
      required: false
      schema:
        openAPIV3Schema:
          description: kube-vip's container image.
          type: string
          default: "ghcr.io/kube-vip/kube-vip:v1.2.3"
          maxLength: 2048
          pattern: '^[a-zA-Z0-9][a-zA-Z0-9._:/@-]*$'
  patches:
    - name: removePlaceholder
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: remove, path: /spec/template/spec/serverRef}
    #include patch.yaml cluster serverRef
    #include patch.yaml cluster identityRef
    #include patch.yaml cluster failureDomains
    #include patch.yaml cluster failureDomainPerNode
    #include patch.yaml cluster region
    #include patch.yaml cluster nodeMetadata
    #include patch.yaml cluster pool
    #include patch.yaml cluster scheduling
    #include patch.yaml cluster diskStorage
    #include patch.yaml cluster imageStorage
    #include patch.yaml cluster seedStorage
    #include patch.yaml cluster abandonAfter
    #include patch.yaml machines image
    #include patch.yaml machines instanceType
    #include patch.yaml machines hardware
    #include patch.yaml machines disks
    #include patch.yaml machines networkDevices
    #include patch.yaml machines placement
    #include patch.yaml machines highAvailability
    #include patch.yaml machines options
    #include patch.yaml machines cloudInit
    #include patch.yaml machines sshAuthorizedKeys
    - name: controlPlanePort
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/controlPlaneEndpoint, value: {port: 6443}}
            - {op: add, path: /spec/template/spec/controlPlaneEndpoint/port, valueFrom: {variable: controlPlaneEndpoint.port}}
        - selector:
            #include select-control-plane.yaml
          jsonPatches:
            - op: replace
              path: /spec/template/spec/kubeadmConfigSpec/initConfiguration/localAPIEndpoint/bindPort
              valueFrom: {variable: controlPlaneEndpoint.port}
            - op: replace
              path: /spec/template/spec/kubeadmConfigSpec/joinConfiguration/controlPlane/localAPIEndpoint/bindPort
              valueFrom: {variable: controlPlaneEndpoint.port}
    - name: controlPlaneHost
      enabledIf: "{{ if .controlPlaneEndpoint.host }}true{{ end }}"
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/controlPlaneEndpoint/host, valueFrom: {variable: controlPlaneEndpoint.host}}
    - name: controlPlaneFromPool
      enabledIf: "{{ if .controlPlaneEndpoint.fromPool }}true{{ end }}"
      definitions:
        - selector:
            #include select-cluster.yaml
          jsonPatches:
            - {op: add, path: /spec/template/spec/controlPlaneEndpointFromPool, valueFrom: {variable: controlPlaneEndpoint.fromPool}}
    - name: prepareImage
      enabledIf: "{{ if .prepareImage }}true{{ end }}"
      definitions:
        - selector:
            #include select-machines.yaml
          jsonPatches:
            - op: add
              path: /spec/template/spec/image/preparation
              valueFrom:
                template: |
                  #include preparation-config.yaml
    - name: guestSettings
      definitions:
        - selector:
            #include select-control-plane.yaml
          jsonPatches:
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/files/-
              valueFrom:
                template: |
                  #include settings.yaml
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/preKubeadmCommands/-
              valueFrom:
                template: >-
                  "sed -i 's|image: .*|image: {{ .kubeVipImage }}|' /etc/kubernetes/manifests/kube-vip.yaml"
        - selector:
            apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
            kind: KubeadmConfigTemplate
            matchResources:
              machineDeploymentClass: {names: [worker]}
          jsonPatches:
            - op: add
              path: /spec/template/spec/files/-
              valueFrom:
                template: |
                  #include settings.yaml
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
  # These two templates cannot be edited, so each change to them needs a new name.
  name: capve-2
spec:
  template:
    spec:
      kubeadmConfigSpec:
        #include control-plane-kubeadm.yaml
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: capve-2
spec:
  template:
    spec:
      #include worker-kubeadm.yaml
