//! Teams that use an identity. In one process they share a token for every VM, so that CAPVE alone
//! keeps them apart.

mod access;
mod bounds;
mod kubectl;
mod quota;
mod separation;

use std::{ops::Deref, time::Duration};

use capve_api::keys;
use capve_simulator::{Profile, VmSummary};
use serde_json::{Value, json};

use crate::{
    faults::machine_harness::MachineHarness,
    support::{
        bases_and_vms,
        fault_injector::endpoint,
        fixture::{GROUP, condition},
        machine_spec, merge, three_nodes,
    },
};

const IDENTITY: &str = "proxmoxclusteridentities/shared";

/// The namespaces `red` and `blue`, and a cluster in `ns`, all of which may use `IDENTITY`.
struct Teams(MachineHarness);

impl Deref for Teams {
    type Target = MachineHarness;

    fn deref(&self) -> &MachineHarness {
        &self.0
    }
}

/// The key of a ProxmoxVM such as `red:a`.
fn key(name: &str) -> String {
    format!("proxmoxvms/{name}")
}

impl Teams {
    async fn new(identity_fields: Value) -> Self {
        Self::on(three_nodes(), identity_fields).await
    }

    async fn on(profile: Profile, identity_fields: Value) -> Self {
        let mut harness = MachineHarness::on(profile);
        for name in ["red", "blue", "ns"] {
            let metadata = json!({"labels": {"tenant": "yes"}});
            let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
            harness.server.create(&format!("namespaces/{name}"), namespace);
        }
        let mut spec = json!({
            "serverRef": {"endpoint": endpoint("pve1"), "secretRef": {"name": "credentials"}},
            "allowedNamespaces": {"selector": {"matchLabels": {"tenant": "yes"}}},
        });
        merge(&mut spec, identity_fields);
        let api_version = format!("{GROUP}/v1beta1");
        let identity =
            json!({"apiVersion": api_version, "kind": "ProxmoxClusterIdentity", "spec": spec});
        harness.server.create(IDENTITY, identity);
        harness.cluster_spec = json!({"identityRef": {"name": "shared"}});
        harness.machine_spec = machine_spec(&harness.proxmox, json!({}));
        harness.add_cluster().await;
        Self(harness)
    }

    fn edit_identity(&self, spec: Value) {
        self.server.patch(IDENTITY, json!({"spec": spec}));
    }

    /// Adds a ProxmoxVM, with `changes` to the whole object.
    fn add(&self, name: &str, changes: Value) {
        let spec = json!({"sites": [{"name": "a", "identityRef": {"name": "shared"}}]});
        let mut object =
            json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxVM", "spec": spec});
        merge(&mut object, changes);
        self.server.create(&key(name), object);
    }

    async fn make(&self, name: &str, spec: Value) {
        self.add(name, json!({"spec": spec}));
        self.settled(name).await;
    }

    fn edit(&self, name: &str, spec: Value) {
        self.server.patch(&key(name), json!({"spec": spec}));
    }

    async fn settled(&self, name: &str) {
        let is_done = || {
            let object = self.server.get(&key(name));
            let last = condition(&object, "Reconciled");
            last["status"] == "True"
                && last["observedGeneration"] == object["metadata"]["generation"]
        };
        self.until(name, is_done).await;
    }

    /// Returns the message once the ProxmoxVM waits for `reason`.
    async fn waits(&self, name: &str, reason: &str) -> String {
        self.until_reason(&key(name), "Reconciled", reason).await
    }

    async fn delete(&self, key: &str) {
        self.server.delete(key);
        self.until_gone(key).await;
    }

    fn claim_of(&self, key: &str) -> Value {
        let object = self.server.get(key);
        object["metadata"]["annotations"][keys::CLAIM].as_str().unwrap().parse().unwrap()
    }

    fn vms(&self) -> Vec<VmSummary> {
        bases_and_vms(&self.proxmox).1
    }

    fn vm(&self, name: &str) -> VmSummary {
        let vmid = &self.claim_of(&key(name))["vmid"];
        self.vms().into_iter().find(|vm| *vmid == vm.vmid).unwrap()
    }
}
