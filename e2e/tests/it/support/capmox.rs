//! Manifests of CAPMOX's shape.

use serde_json::{Value, json};

pub const VERSION: &str = "infrastructure.cluster.x-k8s.io/v1alpha2";

/// A class whose patches read variables in each way that CAPMOX's own does, and pick the VM template
/// by the version of Kubernetes.
pub const CLASS: &str = r#"
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: old}
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2, kind: ProxmoxClusterTemplate, name: old}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: old}
    machineInfrastructure:
      templateRef: &machines {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2, kind: ProxmoxMachineTemplate, name: old}
  workers:
    machineDeployments:
      - class: worker
        infrastructure: {templateRef: *machines}
        bootstrap:
          templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: old}
  variables:
    - name: endpoint
      required: true
      schema:
        openAPIV3Schema: {type: object, properties: {host: {type: string}, port: {type: integer}}}
    - name: clone
      required: true
      schema:
        openAPIV3Schema:
          type: object
          required: [machines]
          properties:
            greeting: {type: string}
            machines: {type: array, items: {type: object, x-kubernetes-preserve-unknown-fields: true}}
  patches:
    - name: cluster
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2
            kind: ProxmoxClusterTemplate
            matchResources: {infrastructureCluster: true}
          jsonPatches:
            - {op: add, path: /spec/template/spec/controlPlaneEndpoint, valueFrom: {variable: endpoint}}
        - selector:
            apiVersion: controlplane.cluster.x-k8s.io/v1beta2
            kind: KubeadmControlPlaneTemplate
            matchResources: {controlPlane: true}
          jsonPatches:
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/preKubeadmCommands
              valueFrom: {template: "[echo {{ .clone.greeting }}]"}
    - name: workers
      enabledIf: "{{ if (index .clone.machines 0).network }}true{{ end }}"
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2
            kind: ProxmoxMachineTemplate
            matchResources: {machineDeploymentClass: {names: [worker]}}
          jsonPatches:
            - {op: replace, path: /spec/template/spec/network, valueFrom: {variable: "clone.machines[0].network"}}
            - {op: add, path: /spec/template/spec/description, value: a worker}
            - op: replace
              path: /spec/template/spec/templateSelector
              valueFrom: {template: "matchTags: [k8s, {{ .builtin.machineDeployment.version }}]"}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2
kind: ProxmoxClusterTemplate
metadata: {name: old}
spec:
  template:
    spec:
      controlPlaneEndpoint: {host: 127.0.0.1, port: 1}
      credentialsRef: {name: own}
      allowedNodes: [pve1, pve2]
      dnsServers: [198.51.100.53]
      ipv4Config: {addresses: [198.51.100.20-198.51.100.40], prefix: 24, gateway: 198.51.100.1}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2
kind: ProxmoxMachineTemplate
metadata: {name: old}
spec:
  template:
    spec:
      format: qcow2
      templateSelector: {matchTags: [k8s], matchPolicy: uniqueSubset}
      vmIDRange: {start: 500, end: 599}
      network: {networkDevices: [{name: net0, bridge: vmbr0}]}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata: {name: old}
spec:
  template:
    spec:
      kubeadmConfigSpec:
        initConfiguration:
          nodeRegistration:
            kubeletExtraArgs: [{name: provider-id, value: "{{ ds.meta_data.provider_id }}"}]
---
# This comment stays, as the object does not change.
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: old}
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs: [{name: provider-id, value: "proxmox://{{ ds.meta_data.instance_id }}"}]
"#;

/// The Cluster `classy` of that class, with no worker yet. Its workers have a second NIC in a VRF.
pub fn cluster_of_class(host: &str, port: u16) -> Value {
    let nics = json!([{"name": "net0", "bridge": "vmbr0"}, {"name": "net1", "bridge": "vmbr0", "vlan": 30}]);
    let vrf = json!({"name": "ext", "table": 500, "interfaces": ["net1"], "routingPolicy": [{"from": "203.0.113.0/24"}]});
    let clone = json!({"greeting": "hello", "machines": [{"network": {"networkDevices": nics, "vrfs": [vrf]}}]});
    let topology = json!({
        "classRef": {"name": "old"}, "version": "v1.36.3", "controlPlane": {"replicas": 1},
        "workers": {"machineDeployments": [{"class": "worker", "name": "pool", "replicas": 0}]},
        "variables": [{"name": "endpoint", "value": {"host": host, "port": port}}, {"name": "clone", "value": clone}],
    });
    json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": "classy"}, "spec": {"topology": topology}})
}

/// A Secret with CAPMOX's keys. Its `url` has no path, as CAPMOX adds that.
pub fn secret(name: &str, url: &str, token: &str, secret: &str) -> Value {
    let data = json!({"url": url.trim_end_matches("/api2/json"), "token": token, "secret": secret});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}
