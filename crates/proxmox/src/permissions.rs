//! What the caller may do, as `/access/permissions` tells it.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::lenient;

/// The caller's privileges: for each path, whether each privilege propagates.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Permissions(BTreeMap<String, BTreeMap<String, serde_json::Value>>);

impl Permissions {
    pub fn is_empty(&self) -> bool {
        self.0.values().all(BTreeMap::is_empty)
    }

    /// Whether every VM is listed. If not, a VM's absence from a list proves nothing.
    pub fn sees_all_vms(&self) -> bool {
        self.allows("/vms/any", "VM.Audit")
    }

    /// The only pools that the caller may make VMs in. It is empty if the caller may make them anywhere.
    pub fn own_pools(&self) -> Vec<&str> {
        if self.allows("/vms/any", "VM.Allocate") {
            return Vec::new();
        }
        let allowed = self.0.iter().filter(|(_, granted)| granted.contains_key("VM.Allocate"));
        allowed.filter_map(|(path, _)| path.strip_prefix("/pool/")).collect()
    }

    /// Whether the caller has `privilege` on every VM that it may make.
    pub fn allows_on_own_vms(&self, privilege: &str) -> bool {
        let pools = self.own_pools();
        let is_on_pool = |pool: &&str| self.allows(&format!("/pool/{pool}"), privilege);
        self.allows("/vms/any", privilege) || (!pools.is_empty() && pools.iter().all(is_on_pool))
    }

    /// The paths on which the caller has its rights on VMs, for a message.
    pub fn own_vms_path(&self) -> String {
        match &self.own_pools()[..] {
            [] => "/vms".to_owned(),
            pools => format!("/pool/{}", pools.join(" and /pool/")),
        }
    }

    /// Whether `SDN.Use` may reach a bridge or vnet, or one of its VLANs. A vnet's zone is not known.
    pub fn allows_bridge(&self, name: &str) -> bool {
        let reaches = |path: &str| match path.split('/').collect::<Vec<_>>()[..] {
            ["", "sdn", "zones", zone] => zone != "localnetwork",
            ["", "sdn", "zones", _, bridge, ..] => bridge == name,
            _ => false,
        };
        self.allows(&format!("/sdn/zones/localnetwork/{name}"), "SDN.Use")
            || self.0.iter().any(|(path, granted)| granted.contains_key("SDN.Use") && reaches(path))
    }

    /// Whether the nearest listed path at or above `path` grants `privilege` there.
    pub fn allows(&self, path: &str, privilege: &str) -> bool {
        let ancestors = std::path::Path::new(path).ancestors().filter_map(|path| path.to_str());
        let mut listed = ancestors.filter_map(|ancestor| Some((ancestor, self.0.get(ancestor)?)));
        listed.next().is_some_and(|(nearest, granted)| {
            granted.get(privilege).is_some_and(|propagates| {
                nearest == path || lenient::flag(propagates).unwrap_or(false)
            })
        })
    }
}
