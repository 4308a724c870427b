//! What a VM is given only once, when it is made. A later edit cannot reach it, and is reported.

use std::{collections::BTreeMap, net::IpAddr};

use capve_proxmox::Mac;
use serde::{Deserialize, Serialize};
use serde_with::{DisplayFromStr, serde_as};

use crate::{Claim, Difference, NicRecord, Vm};

const NEW_VM: &str =
    "a guest is given that only when its VM is made; put it back, or make a new ProxmoxVM";

/// The settings that count only when a VM is made. Claims store this type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FirstBoot {
    pub nics: Vec<GuestNic>,
    /// Other fields of the spec by their paths, each with its value or, if that may be secret, a digest.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
}

/// What the seed tells a guest about one NIC.
#[serde_as]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GuestNic {
    pub name: String,
    /// What the guest knows the NIC by. It is filled in for the claim.
    #[serde_as(as = "Option<DisplayFromStr>")]
    pub mac: Option<Mac>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<StaticAddress>,
    /// Whether it gets an address that only the guest can tell.
    pub dynamic: bool,
    /// Its addresses, routes and resolver in words. Empty if it has none.
    pub settings: String,
    /// Whether the spec states any of that. The first NIC has DHCP unasked.
    #[serde(skip)]
    pub is_stated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StaticAddress {
    pub ip: IpAddr,
    /// The namespace, kind and name of the pool that it came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
}

impl FirstBoot {
    /// This, as it is given to a VM with `nics`. One that has no name yet counts by its place.
    pub(crate) fn given_to(&self, nics: &[NicRecord]) -> Self {
        let mut given = self.clone();
        for (slot, guest) in given.nics.iter_mut().enumerate() {
            let named = nics.iter().find(|nic| nic.is_named(&guest.name));
            let nameless = nics.iter().find(|nic| nic.name.is_none() && nic.slot == slot);
            guest.is_stated = false;
            guest.mac = named.or(nameless).map(|nic| nic.mac);
        }
        given
    }

    /// The settings of `nic`, if it was given any.
    pub fn of_nic(&self, nic: &NicRecord) -> Option<&GuestNic> {
        let by_mac = self.nics.iter().find(|guest| guest.mac == Some(nic.mac));
        by_mac.or_else(|| self.nics.iter().find(|guest| nic.is_named(&guest.name)))
    }

    /// The edits that this makes to what the claim's VM was given.
    pub fn differences(&self, claim: &Claim, vm: &Vm) -> Vec<Difference> {
        let Some(given) = &claim.first_boot else { return Vec::new() };
        let mut found = Vec::new();
        for wanted in &self.nics {
            let Some(nic) = claim.nics.iter().flatten().find(|nic| nic.is_named(&wanted.name))
            else {
                continue;
            };
            let present = given.nics.iter().find(|guest| guest.mac == Some(nic.mac));
            let present = present.map_or("", |guest| &guest.settings);
            // A NIC that the spec says nothing of may be as it likes, unless it has an address of ours.
            let has_address = given.of_nic(nic).is_some_and(|guest| !guest.addresses.is_empty());
            if present != wanted.settings && (has_address || wanted.is_stated) {
                let key = format!("networkDevices[{}]", wanted.name);
                let why = format!("for the MAC address {}, {NEW_VM}", nic.mac);
                found.push(Difference::by_hand(&key, present, &wanted.settings, &why));
            }
        }
        for (field, wanted) in &self.fields {
            let recorded = given.fields.get(field).map_or("", String::as_str);
            // Its Secret was gone by the time of the first look.
            if recorded.is_empty() && field == "cloudInit.userData" && !given.nics.is_empty() {
                continue;
            }
            let root = vm.config.boot_disk().and_then(|disk| disk.volume);
            let (present, why) = match field.as_str() {
                "node" | "placement.nodes" => (
                    vm.node.to_string(),
                    "a VM is placed only once; migrate it in Proxmox, or put that back",
                ),
                "storage" => (
                    root.map(|root| root.storage.to_string()).unwrap_or_default(),
                    "move the root disk in Proxmox, or put that back",
                ),
                "vmID" => (vm.vmid.to_string(), "a VM keeps its VMID; put that back"),
                "pool" => (
                    recorded.to_owned(),
                    "it counts only for a new VM; change the pool in Proxmox, and remove the field",
                ),
                "disks[root].size" => {
                    (recorded.to_owned(), "it is added only once; give the whole size")
                }
                _ => (recorded.to_owned(), NEW_VM),
            };
            if recorded != wanted && !wanted.split(',').any(|allowed| allowed == present) {
                found.push(Difference::by_hand(field, &present, wanted, why));
            }
        }
        found
    }
}
