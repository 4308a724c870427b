//! The operator, who drains nodes and rebalances.

use serde_json::{Value, json};

use super::{History, NODES};
use crate::support::fixture::{GROUP, condition};

const DRAIN: &str = "proxmoxnodemaintenances/drain";
const REBALANCE: &str = "proxmoxrebalances/rebalance";

impl History {
    /// Begins or ends a drain or a rebalance.
    pub fn operator_acts(&mut self) {
        let (node, is_drain) = (self.pick(&NODES), self.random.u32(..4) > 0);
        let installation = &self.installations[self.random.usize(..self.installations.len())];
        let (name, kind, spec) = if is_drain {
            (DRAIN, "ProxmoxNodeMaintenance", json!({"node": node, "drain": true}))
        } else {
            (REBALANCE, "ProxmoxRebalance", json!({}))
        };
        if installation.server.get(name).is_null() {
            self.transcript.note(format!("{} gets a {kind} with {spec}", installation.id));
            let object =
                json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": kind, "spec": spec});
            installation.server.create(name, object);
        } else {
            self.transcript.note(format!("the {kind} of {} is deleted", installation.id));
            installation.server.delete(name);
        }
    }

    /// Checks, once all is at rest, that each drain tells the truth about its node, and ends it.
    pub fn audit_drains(&self) {
        for installation in &self.installations {
            let drain = installation.server.get(DRAIN);
            if drain.is_null() {
                continue;
            }
            let guests = drain["status"]["guests"].as_array().unwrap();
            let is_safe = condition(&drain, "SafeToReboot")["status"] == "True";
            for vm in self.vms.iter().filter(|vm| drain["spec"]["node"] == vm.node) {
                let has_reason = |it: &Value| it["vmID"] == vm.vmid && it["message"].is_string();
                assert!(guests.iter().any(has_reason), "VM {} stays unexplained: {drain}", vm.vmid);
                assert!(!(is_safe && vm.running), "VM {} runs: {drain}", vm.vmid);
            }
            installation.server.delete(DRAIN);
        }
    }
}
