//! CAPMOX's CRDs, and what its manager makes, in the shape of the sample's objects.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use base64::prelude::*;
use capve_cloudinit::{Bootstrap, MetaData, Network, Nic, Seed};
use capve_e2e::{Shell, proxmox::Proxmox};
use serde_json::{Value, json};

use super::{definition, template_of};
use crate::support::{capmox::VERSION, merge};

pub const NAMESPACE: &str = "sample-207c";
pub const TEMPLATE: u32 = 9000;

/// Each field is a path, and after a colon its type if that is not `string`.
const MACHINE_FIELDS: &str = "providerID virtualMachineID:integer sourceNode templateID:integer description format \
    templateSelector.matchTags[] templateSelector.matchPolicy full:boolean numCores:integer numSockets:integer memoryMiB:integer \
    disks.bootVolume.disk disks.bootVolume.sizeGb:integer vmIDRange.start:integer vmIDRange.end:integer \
    checks.skipCloudInitStatus:boolean checks.skipQemuGuestAgent:boolean \
    network.networkDevices[].name network.networkDevices[].bridge network.networkDevices[].model network.networkDevices[].vlan:integer \
    network.networkDevices[].defaultIPv4:boolean network.networkDevices[].defaultIPv6:boolean \
    network.vrfs[].name network.vrfs[].table:integer network.vrfs[].interfaces[] network.vrfs[].routingPolicy[].from";
const CLUSTER_FIELDS: &str = "controlPlaneEndpoint.host controlPlaneEndpoint.port:integer externalManagedControlPlane:boolean \
    allowedNodes[] dnsServers[] credentialsRef.name ipv4Config.addresses[] ipv4Config.prefix:integer ipv4Config.gateway ipv4Config.metric:integer";

fn schema(fields: &str) -> Value {
    let mut root = json!({});
    for field in fields.split_whitespace() {
        let (path, field_type) = field.split_once(':').unwrap_or((field, "string"));
        let mut schema = &mut root;
        for key in path.replace("[]", ".[]").split('.') {
            schema["type"] = json!(if key == "[]" { "array" } else { "object" });
            schema =
                if key == "[]" { &mut schema["items"] } else { &mut schema["properties"][key] };
        }
        schema["type"] = json!(field_type);
    }
    if let Some(metric) = root.pointer_mut("/properties/ipv4Config/properties/metric") {
        metric["default"] = json!(100);
    }
    root
}

/// The four CRDs. Nothing answers at their conversion webhook. CAPMOX's own take their place if they
/// are among the test data.
pub fn definitions() -> Vec<Value> {
    let labels =
        json!({"cluster.x-k8s.io/v1beta1": "v1alpha1", "cluster.x-k8s.io/v1beta2": "v1alpha2"});
    let any = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let mut definitions = Vec::new();
    for (kind, fields) in [("ProxmoxCluster", CLUSTER_FIELDS), ("ProxmoxMachine", MACHINE_FIELDS)] {
        for (kind, spec) in [
            (kind.to_owned(), schema(fields)),
            (format!("{kind}Template"), template_of(schema(fields))),
        ] {
            let mut crd =
                definition(&kind, &[("v1alpha1", any.clone()), ("v1alpha2", spec)], labels.clone());
            let file = format!(
                "capmox/crds/infrastructure.cluster.x-k8s.io_{}s.yaml",
                kind.to_lowercase()
            );
            if let Ok(text) =
                fs::read_to_string(Path::new(&std::env::var("CAPVE_TEST_DATA").unwrap()).join(file))
            {
                crd["spec"] = serde_saphyr::from_str::<Value>(&text).unwrap()["spec"].take();
            }
            let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:1/convert"}});
            crd["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
            definitions.push(crd);
        }
    }
    definitions
}

/// A webhook that refuses every write to a ProxmoxMachine, as CAPMOX's does once its manager has stopped.
pub fn dead_webhook() -> Value {
    let rule = json!({"apiGroups": ["infrastructure.cluster.x-k8s.io"], "apiVersions": ["v1alpha2"], "operations": ["UPDATE"], "resources": ["proxmoxmachines"]});
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "capmox-validating-webhook-configuration"},
        "webhooks": [{
            "name": "validation.proxmoxmachine.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "failurePolicy": "Fail", "rules": [rule], "clientConfig": {"url": "https://127.0.0.1:1/validate"},
        }],
    })
}

/// The objects of one of the sample's files, as they were recorded.
pub fn recorded(file: &str) -> Vec<Value> {
    let list: Value =
        serde_saphyr::from_str(&crate::published::read(&format!("capmox/{file}.yaml"))).unwrap();
    list["items"].as_array().unwrap().clone()
}

/// `object` as its user or its manager would have created it.
pub fn as_created(mut object: Value) -> Value {
    let metadata = json!({"uid": null, "resourceVersion": null, "creationTimestamp": null, "generation": null, "finalizers": null, "ownerReferences": null});
    json_patch::merge(&mut object, &json!({"metadata": metadata, "status": null}));
    object
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn owned_by(owner: &Value, is_controller: bool) -> Value {
    json!([{"apiVersion": VERSION, "kind": owner["kind"], "name": name(owner), "uid": owner["metadata"]["uid"], "controller": is_controller}])
}

pub struct Manager<'a> {
    pub shell: &'a Shell,
    pub proxmox: &'a Proxmox,
}

impl Manager<'_> {
    async fn patch(&self, object: &str, patch: Value) -> Result<()> {
        let line =
            format!("kubectl -n {NAMESPACE} patch {object} --type merge --patch-file /dev/stdin");
        self.shell.pipe(&line, &patch.to_string()).await.map(drop)
    }

    /// Does what can be done for each cluster and machine, and returns how many machines have a VM.
    pub async fn reconcile(&self) -> Result<usize> {
        let objects = self
            .shell
            .list(&format!("proxmoxclusters,proxmoxmachines,machines -n {NAMESPACE}"))
            .await?;
        let of_kind =
            |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
        for cluster in
            of_kind("ProxmoxCluster").filter(|it| it["status"]["initialization"].is_null())
        {
            self.provision_cluster(cluster).await?;
        }
        for machine in of_kind("ProxmoxMachine").filter(|it| it["spec"]["providerID"].is_null()) {
            let cluster_name = |object: &Value| {
                object["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"].clone()
            };
            let cluster =
                of_kind("ProxmoxCluster").find(|it| cluster_name(it) == cluster_name(machine));
            let owner = of_kind("Machine")
                .find(|it| it["spec"]["infrastructureRef"]["name"] == name(machine));
            if let Some(secret) =
                owner.and_then(|owner| owner["spec"]["bootstrap"]["dataSecretName"].as_str())
            {
                self.provision_machine(machine, cluster.context("no cluster")?, secret).await?;
            }
        }
        Ok(of_kind("ProxmoxMachine").filter(|it| !it["spec"]["providerID"].is_null()).count())
    }

    async fn provision_cluster(&self, cluster: &Value) -> Result<()> {
        let (mut pool, config) =
            (as_created(recorded("inclusterippool").remove(0)), &cluster["spec"]["ipv4Config"]);
        let metadata = json!({"name": format!("{}-v4-icip", name(cluster)), "ownerReferences": owned_by(cluster, true)});
        merge(
            &mut pool,
            json!({"metadata": metadata, "spec": {"addresses": config["addresses"], "gateway": config["gateway"]}}),
        );
        self.shell.apply(&[pool]).await?;
        if let Some(secret) = cluster["spec"]["credentialsRef"]["name"].as_str() {
            let finalizers = ["proxmoxcluster.infrastructure.cluster.x-k8s.io/secret"];
            let metadata =
                json!({"finalizers": finalizers, "ownerReferences": owned_by(cluster, false)});
            self.patch(&format!("secret/{secret}"), json!({"metadata": metadata})).await?;
        }
        let (sample, object) =
            (recorded("proxmoxcluster").remove(0), format!("proxmoxcluster/{}", name(cluster)));
        self.patch(&object, json!({"metadata": {"finalizers": sample["metadata"]["finalizers"]}}))
            .await?;
        self.patch(&format!("{object} --subresource status"), json!({"status": sample["status"]}))
            .await
    }

    async fn provision_machine(
        &self,
        machine: &Value,
        cluster: &Value,
        secret: &str,
    ) -> Result<()> {
        let claim_name = format!("{}-net0-00-inet", name(machine));
        let mut claim = as_created(recorded("ipaddressclaim").remove(0));
        let labels = json!({"cluster.x-k8s.io/cluster-name": machine["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"]});
        let metadata = json!({"name": claim_name, "labels": labels, "ownerReferences": owned_by(machine, true)});
        merge(
            &mut claim,
            json!({"metadata": metadata, "spec": {"poolRef": {"name": format!("{}-v4-icip", name(cluster))}}}),
        );
        self.shell.apply(&[claim]).await?;
        let address = self
            .shell
            .get(&format!("ipaddress.ipam.cluster.x-k8s.io/{claim_name} -n {NAMESPACE}"))
            .await?;
        let secret = self.shell.get(&format!("secret/{secret} -n {NAMESPACE}")).await?;
        let bootstrap = BASE64_STANDARD.decode(secret["data"]["value"].as_str().unwrap())?;

        let vmid = 99 + self.proxmox.simulator.vms().len();
        let provider_id = self.make_vm(name(machine), vmid, bootstrap).await.unwrap();
        let (mut sample, object) =
            (recorded("proxmoxmachine").remove(0), format!("proxmoxmachine/{}", name(machine)));
        sample["status"]["addresses"][1]["address"] = address["spec"]["address"].clone();
        let spec = json!({"providerID": provider_id, "virtualMachineID": vmid});
        self.patch(
            &object,
            json!({"metadata": {"finalizers": sample["metadata"]["finalizers"]}, "spec": spec}),
        )
        .await
        .unwrap();
        self.patch(&format!("{object} --subresource status"), json!({"status": sample["status"]}))
            .await
            .unwrap();
        Ok(())
    }

    /// Clones the template, and starts the clone with a seed. Returns its provider ID.
    async fn make_vm(&self, name: &str, vmid: usize, bootstrap: Vec<u8>) -> Result<String> {
        let (proxmox, path) = (self.proxmox, format!("/nodes/pve2/qemu/{vmid}"));
        let clone = json!({"newid": vmid, "name": name, "full": 1, "target": "pve2"});
        proxmox.admin(&format!("POST /nodes/pve1/qemu/{TEMPLATE}/clone"), clone).await?;
        proxmox
            .admin(&format!("PUT {path}/resize"), json!({"disk": "scsi0", "size": "100G"}))
            .await?;
        let config = proxmox.admin(&format!("GET {path}/config"), Value::Null).await?;
        let uuid = config["smbios1"].as_str().unwrap().replace("uuid=", "");
        let provider_id = format!("proxmox://{uuid}");
        let seed = Seed {
            bootstrap: &Bootstrap::new(bootstrap),
            user_config: &Default::default(),
            ssh_keys: &[],
            meta_data: MetaData {
                instance_id: uuid,
                hostname: name,
                provider_id: provider_id.clone(),
                proxmox_node: "pve2",
                zone: None,
                addresses: Vec::new(),
                kubernetes_version: Some("v1.36.3"),
                control_plane_endpoint: None,
            },
            network: &Network {
                nics: vec![Nic { name: "eth0".into(), ..Nic::default() }],
                vrfs: Vec::new(),
            },
            macs: vec![config["net0"].as_str().unwrap()["virtio=".len()..][..17].to_lowercase()],
        };
        let iso = format!("local:iso/user-data-{vmid}.iso");
        proxmox.simulator.set_file("pve2", &iso, Some(seed.render().iso()?.into()));
        let settings = json!({"ide0": format!("{iso},media=cdrom"), "boot": "order=scsi0;ide0", "cores": 4, "sockets": 2, "memory": 16384});
        proxmox.admin(&format!("PUT {path}/config"), settings).await?;
        proxmox.admin(&format!("POST {path}/status/start"), Value::Null).await?;
        Ok(provider_id)
    }

    /// Ejects and deletes the seeds of the workers. As in the sample, the control plane keeps its own.
    pub async fn eject_workers_seeds(&self) -> Result<()> {
        for vm in
            self.proxmox.simulator.vms().iter().filter(|vm| vm.config["name"].contains("workers"))
        {
            let call = format!("PUT /nodes/pve2/qemu/{}/config", vm.vmid);
            self.proxmox.admin(&call, json!({"ide0": "none,media=cdrom"})).await?;
            self.proxmox.simulator.set_file(
                "pve2",
                &format!("local:iso/user-data-{}.iso", vm.vmid),
                None,
            );
        }
        Ok(())
    }
}
