//! The labels and provider ID that a Node should have, and the patch that sets them.

use std::collections::BTreeMap;

use capve_api::{ProxmoxMachine, cluster::ZoneSource, keys};
use capve_vm::uuid_of_provider_id;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use uuid::Uuid;

/// The taint of a kubelet that expects a cloud controller manager.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// A label that CAPVE sets, and the related labels of other programs that constrain it.
struct Label {
    key: &'static str,
    /// A label that a cloud controller manager also sets. It would undo a change to `key` alone.
    managed: Option<&'static str>,
    /// A label whose value `key` must have, or proxmox-csi-plugin fails to register.
    dictated: Option<&'static str>,
}

const LABELS: [Label; 3] = [
    Label {
        key: "topology.kubernetes.io/region",
        managed: Some("failure-domain.beta.kubernetes.io/region"),
        dictated: Some("topology.proxmox.sinextra.dev/region"),
    },
    Label {
        key: "topology.kubernetes.io/zone",
        managed: Some("failure-domain.beta.kubernetes.io/zone"),
        dictated: Some("topology.proxmox.sinextra.dev/node"),
    },
    Label { key: keys::HOST_LABEL, managed: None, dictated: None },
];

/// Where a machine's VM runs.
#[derive(Clone, PartialEq)]
pub struct Place {
    pub uuid: Uuid,
    pub provider_id: String,
    /// The value for each of `LABELS`.
    values: [String; 3],
}

/// The parts of a Node that matter here.
#[derive(Clone, Default, PartialEq)]
pub struct Seen {
    pub provider_id: Option<String>,
    /// Whether the Node has the taint `UNINITIALIZED`.
    pub is_uninitialized: bool,
    system_uuid: Option<Uuid>,
    labels: BTreeMap<String, String>,
    /// The labels that CAPVE has set. They are stored as JSON, which every later release must read.
    own: BTreeMap<String, String>,
}

impl Place {
    /// The place of `machine`, or `None` until its VM has run.
    pub fn of(machine: &ProxmoxMachine, zone: ZoneSource) -> Option<Self> {
        let status = machine.status.as_ref()?;
        let provider_id = machine.spec.provider_id.clone()?;
        let host = status.node.clone()?;
        let domain = status.failure_domain.clone().filter(|_| zone != ZoneSource::Host);
        Some(Self {
            values: [status.region.clone()?, domain.unwrap_or(host.clone()), host],
            uuid: uuid_of_provider_id(&provider_id).ok()?,
            provider_id,
        })
    }
}

impl From<Node> for Seen {
    fn from(node: Node) -> Self {
        let mut labels = node.metadata.labels.unwrap_or_default();
        let known =
            LABELS.iter().flat_map(|label| [Some(label.key), label.managed, label.dictated]);
        labels.retain(|key, _| known.clone().any(|known| known == Some(key)));
        let own = node.metadata.annotations.and_then(|mut all| all.remove(keys::OWN_LABELS));
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        Self {
            is_uninitialized: taints.any(|taint| taint.key == UNINITIALIZED),
            provider_id: node.spec.and_then(|spec| spec.provider_id).filter(|id| !id.is_empty()),
            system_uuid: node.status.and_then(|status| status.node_info?.system_uuid.parse().ok()),
            own: own.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
            labels,
        }
    }
}

impl Seen {
    /// The UUID of the VM.
    pub fn uuid(&self) -> Option<Uuid> {
        self.provider_id.as_ref().and_then(|id| uuid_of_provider_id(id).ok()).or(self.system_uuid)
    }

    /// The patch for this Node, or `None` if nothing is to change. A label that someone else has
    /// set stays as it is.
    pub fn patch(&self, place: &Place) -> Option<Value> {
        let mut labels = BTreeMap::new();
        let mut own = self.own.clone();
        let value_of = |key: Option<&str>| self.labels.get(key?);
        for (Label { key, managed, dictated }, value) in LABELS.iter().zip(&place.values) {
            let present = self.labels.get(*key);
            let wanted = value_of(*dictated).unwrap_or(value);
            let is_ours = present.is_none() || present == self.own.get(*key);
            if is_ours && value_of(*managed).is_none() && present != Some(wanted) {
                labels.insert(key, wanted);
                own.insert((*key).to_owned(), wanted.clone());
            }
        }
        let mut patch = json!({});
        if !labels.is_empty() {
            let annotations = json!({keys::OWN_LABELS: json!(own).to_string()});
            patch["metadata"] = json!({"labels": labels, "annotations": annotations});
        }
        if self.provider_id.is_none() {
            patch["spec"] = json!({"providerID": place.provider_id});
        }
        (patch != json!({})).then_some(patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "proxmox://0b5f6e0a-1111-4222-8333-444455556666";
    const REGION: &str = "topology.kubernetes.io/region";
    const ZONE: &str = "topology.kubernetes.io/zone";

    /// The labels set on a Node with `labels`, on `pve2` in the zone `b`. `own` is in format 1.
    fn changes(labels: Value, own: &str) -> Value {
        let metadata = json!({"labels": labels, "annotations": {keys::OWN_LABELS: own}});
        let node: Node = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let values = ["site", "b", "pve2"].map(String::from);
        let place = Place { uuid: Uuid::nil(), provider_id: ID.into(), values };
        Seen::from(node).patch(&place).unwrap()["metadata"]["labels"].take()
    }

    #[test]
    fn only_a_label_that_is_absent_or_as_we_left_it_is_set() {
        let own = r#"{"topology.kubernetes.io/region":"old","topology.kubernetes.io/zone":"a"}"#;
        assert_eq!(
            changes(json!({REGION: "edited", ZONE: "a"}), own),
            json!({ZONE: "b", keys::HOST_LABEL: "pve2"})
        );
    }

    #[test]
    fn a_cloud_controller_manager_and_the_csi_plugin_have_their_way() {
        let own = r#"{"topology.kubernetes.io/zone":"pve1"}"#;
        let labels = json!({
            ZONE: "pve1", "failure-domain.beta.kubernetes.io/zone": "pve1",
            "topology.proxmox.sinextra.dev/region": "theirs",
        });
        assert_eq!(changes(labels, own), json!({REGION: "theirs", keys::HOST_LABEL: "pve2"}));
    }
}
