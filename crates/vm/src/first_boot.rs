//! What a VM is given only once, when it is made. A later edit cannot reach it, and is reported.

use std::{collections::BTreeMap, net::IpAddr};

use capve_proxmox::{Mac, VmConfig};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, DisplayFromStr, SerializeDisplay, serde_as};

use crate::{Claim, Difference, NicRecord, OwnerLine, Vm};

const NEW_VM: &str =
    "a guest is given that only when its VM is made; put it back, or make a new ProxmoxVM";

/// The settings that count only when a VM is made. Claims store this type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FirstBoot {
    pub nics: Vec<GuestNic>,
    /// Other fields of the spec, each with its value or, if that may be secret, a digest.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<FirstBootField, String>,
}

/// A field of a ProxmoxVM's spec that counts only when its VM is made. Claims store its path.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    SerializeDisplay,
    DeserializeFromStr,
)]
pub enum FirstBootField {
    #[strum(serialize = "node")]
    Node,
    #[strum(serialize = "placement.nodes")]
    PlacementNodes,
    #[strum(serialize = "vmID")]
    VmId,
    #[strum(serialize = "storage")]
    Storage,
    #[strum(serialize = "pool")]
    Pool,
    #[strum(serialize = "disks[root].size")]
    ExtraRootSize,
    #[strum(serialize = "sshAuthorizedKeys")]
    SshKeys,
    #[strum(serialize = "cloudInit.user")]
    User,
    #[strum(serialize = "cloudInit.userData")]
    UserData,
    #[strum(serialize = "disks[].mountPoint")]
    Mounts,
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
    /// The NIC's addresses, routes and resolver in words. Empty if it has none, or if only its
    /// addresses are known.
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

impl GuestNic {
    pub(crate) fn ips(&self) -> Vec<IpAddr> {
        self.addresses.iter().map(|address| address.ip).collect()
    }

    /// What it has in words, if that is not what is `wanted`.
    fn settings_unlike(&self, wanted: &Self) -> Option<String> {
        if self.settings.is_empty() && !self.addresses.is_empty() {
            let words = Vec::from_iter(self.ips().iter().map(IpAddr::to_string));
            return (self.ips() != wanted.ips()).then(|| words.join(" "));
        }
        (self.settings != wanted.settings).then(|| self.settings.clone())
    }
}

impl FirstBootField {
    /// What `vm` has just now, for a field that an administrator can put right in Proxmox.
    fn value_in(self, vm: &Vm) -> Option<String> {
        match self {
            Self::Node | Self::PlacementNodes => Some(vm.node.to_string()),
            Self::Storage => Some(vm.config.boot_disk()?.volume?.storage.to_string()),
            Self::VmId => Some(vm.vmid.to_string()),
            _ => None,
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Node | Self::PlacementNodes => {
                "a VM is placed only once; migrate it in Proxmox, or put that back"
            }
            Self::Storage => "move the root disk in Proxmox, or put that back",
            Self::VmId => "a VM keeps its VMID; put that back",
            Self::Pool => {
                "it counts only for a new VM; change the pool in Proxmox, and remove the field"
            }
            Self::ExtraRootSize => "it is added only once; give the whole size",
            Self::Mounts => {
                "disks are mounted only when a VM is made; put that back, and mount the disk in the guest"
            }
            Self::SshKeys | Self::User | Self::UserData => NEW_VM,
        }
    }
}

impl FirstBoot {
    /// These settings as they are given to a VM with `nics`. A NIC that has no name yet counts by
    /// its place.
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

    /// These settings for a VM that was found: where its owner line has other addresses, the guest
    /// has those.
    pub(crate) fn with_addresses_of(mut self, config: &VmConfig, nics: &[NicRecord]) -> Self {
        let Some(line) = OwnerLine::of(config) else { return self };
        for nic in nics {
            let Some(ips) = line.addresses.get(&nic.slot) else { continue };
            let addresses = ips.iter().map(|ip| StaticAddress { ip: *ip, pool: None }).collect();
            match self.nics.iter_mut().find(|guest| guest.mac == Some(nic.mac)) {
                Some(guest) if guest.ips() == *ips => {}
                Some(guest) => (guest.addresses, guest.settings) = (addresses, String::new()),
                None => self.nics.push(GuestNic {
                    mac: Some(nic.mac),
                    addresses,
                    dynamic: true,
                    ..GuestNic::default()
                }),
            }
        }
        self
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
            let present = present.cloned().unwrap_or_default().settings_unlike(wanted);
            // A NIC that the spec says nothing of may be as it likes, unless it has an address of ours.
            let has_address = given.of_nic(nic).is_some_and(|guest| !guest.addresses.is_empty());
            if let Some(present) = present.filter(|_| has_address || wanted.is_stated) {
                let key = format!("networkDevices[{}]", wanted.name);
                let why = format!("for the MAC address {}, {NEW_VM}", nic.mac);
                found.push(Difference::by_hand(&key, &present, &wanted.settings, &why));
            }
        }
        for (field, wanted) in &self.fields {
            let recorded = given.fields.get(field).cloned().unwrap_or_default();
            // Its Secret was gone by the time of the first look.
            if recorded.is_empty() && *field == FirstBootField::UserData && !given.nics.is_empty() {
                continue;
            }
            let present = field.value_in(vm).unwrap_or(recorded.clone());
            if recorded != *wanted && !wanted.split(',').any(|allowed| allowed == present) {
                found.push(Difference::by_hand(
                    &field.to_string(),
                    &present,
                    wanted,
                    field.remedy(),
                ));
            }
        }
        found
    }
}
