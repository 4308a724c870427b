//! NICs are known by name. The claim records which of the VM's has which name, so that each keeps
//! its slot and its MAC address while others come and go.

use std::net::IpAddr;

use capve_proxmox::{Mac, PropertyString, VmConfig};
use serde::{Deserialize, Serialize};
use serde_with::{DisplayFromStr, serde_as};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::Claim;

/// A NIC as a spec describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Nic {
    pub name: String,
    /// The N of `netN`: its place in the spec, until it is bound to a VM.
    pub slot: usize,
    /// The NIC's settings, with the defaults and without the MAC address.
    pub settings: PropertyString,
    /// The settings that the spec states. A 0 stands for none.
    pub stated: PropertyString,
    pub mac: Option<Mac>,
    /// Whether an address that is not given follows from its name, and not from its slot. Its name
    /// can then be told from the VM alone.
    pub has_named_mac: bool,
    /// Whether its model is that of the template's NIC, as the spec states none.
    pub inherits_model: bool,
}

/// A NIC that a VM has, or is about to be made with. Claims store this type.
#[serde_as]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicRecord {
    /// The NIC's name, or `None` for one that no spec has named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub slot: usize,
    #[serde_as(as = "DisplayFromStr")]
    pub mac: Mac,
    /// The bridge and any VLAN, such as `vmbr0.20`.
    pub network: String,
    /// The addresses that Proxmox's own cloud-init drive gives the NIC, as it may on an adopted VM.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
}

/// A test of whether a NIC of the spec is the one that a VM has.
type NicMatcher<'a> = dyn Fn(&Nic, &NicRecord) -> bool + 'a;

pub(crate) fn nic_key(slot: usize) -> String {
    format!("net{slot}")
}

fn network_of(settings: &PropertyString) -> String {
    let bridge = settings.get("bridge").unwrap_or_default();
    match settings.get("tag").filter(|tag| *tag != "0") {
        Some(tag) => format!("{bridge}.{tag}"),
        None => bridge.to_owned(),
    }
}

/// Proxmox files the MAC address under the model's name.
pub(crate) fn model_of(settings: &PropertyString) -> Option<String> {
    let filed = settings.iter().find(|(name, value)| *name != "macaddr" && value.contains(':'));
    filed.map(|(name, _)| name).or(settings.get("model")).map(String::from)
}

fn settings_in(config: &VmConfig, slot: usize) -> PropertyString {
    PropertyString::parse(config.get(&nic_key(slot)).unwrap_or_default(), "model")
}

fn derived_mac(uuid: Uuid, label: &str) -> Mac {
    const LOCAL_UNICAST: u8 = 0x02;
    let hash = Sha256::new().chain_update(uuid).chain_update(label).finalize();
    Mac([LOCAL_UNICAST, hash[0], hash[1], hash[2], hash[3], hash[4]])
}

impl Nic {
    pub(crate) fn key(&self) -> String {
        nic_key(self.slot)
    }

    /// The value of its config key, with the address `mac`.
    pub(crate) fn value(&self, mac: &str) -> String {
        format!("{},macaddr={mac}", self.settings)
    }

    /// The user's address, or one that follows from the UUID: the seed names it before the VM exists.
    pub fn mac_in(&self, uuid: Uuid) -> Mac {
        let derived =
            if self.has_named_mac { self.named_mac(uuid) } else { derived_mac(uuid, &self.key()) };
        self.mac.unwrap_or(derived)
    }

    fn named_mac(&self, uuid: Uuid) -> Mac {
        derived_mac(uuid, &format!("nic/{}", self.name))
    }

    pub(crate) fn record(&self, uuid: Uuid) -> NicRecord {
        NicRecord {
            name: Some(self.name.clone()),
            slot: self.slot,
            mac: self.mac_in(uuid),
            network: network_of(&self.settings),
            addresses: Vec::new(),
        }
    }

    /// The NIC's settings on a VM whose template's NIC is a `model`.
    pub(crate) fn settings_with(&self, model: Option<String>) -> PropertyString {
        let inherited = model.filter(|_| self.inherits_model);
        let changed = inherited.and_then(|model| PropertyString::new().with("model", model).ok());
        changed.map_or(self.settings.clone(), |model| {
            model.and(&self.settings.clone().without("model"))
        })
    }

    /// The `present` settings of a NIC, changed only in what the spec states.
    fn stated_over(&self, present: &PropertyString) -> PropertyString {
        // Proxmox files the MAC address under the model's name.
        let pairs = present.iter().filter(|(name, _)| *name != "macaddr");
        let pairs = pairs
            .map(|(name, value)| if value.contains(':') { ("model", name) } else { (name, value) });
        let unstated = pairs.filter(|(name, _)| self.stated.get(name).is_none());
        let stated = self.stated.iter().filter(|pair| !matches!(pair, ("mtu" | "tag", "0")));
        let all =
            Vec::from_iter(unstated.chain(stated).map(|(name, value)| format!("{name}={value}")));
        PropertyString::parse(&all.join(","), "model")
    }
}

impl Claim {
    /// The records of the NICs in `config`, each with its name among `wanted` or its earlier one.
    pub(crate) fn nics_in(&self, wanted: &[Nic], config: &VmConfig) -> Vec<NicRecord> {
        let mut found = NicRecord::all_in(config);
        for record in &mut found {
            let earlier = self.nics.iter().flatten().find(|earlier| earlier.slot == record.slot);
            record.name = earlier.and_then(|earlier| earlier.name.clone());
        }

        // A NIC that someone added to a VM of ours is not ours to name.
        let is_open = self.adopted || self.nics.is_none();
        let is_ours = |record: &NicRecord| {
            is_open
                || self.managed.as_ref().is_some_and(|it| it.keys.contains(&nic_key(record.slot)))
        };
        let shares_network = |nic: &Nic, record: &NicRecord| {
            let settings = self.settings_for(nic, &settings_in(config, record.slot));
            is_ours(record) && network_of(&settings) == record.network
        };
        // The surest sign comes first. A name that is new on a dropped NIC's network renames that.
        let matchers: [&NicMatcher; 4] = [
            &|nic, record| record.mac == self.mac_for(nic),
            &|nic, record| shares_network(nic, record) && nic.slot == record.slot,
            &shares_network,
            &|nic, record| is_open && record.name.is_none() && nic.slot == record.slot,
        ];
        let is_taken = |record: &NicRecord| wanted.iter().any(|nic| record.is_named(&nic.name));
        for is_it in matchers {
            for nic in wanted {
                if !found.iter().any(|record| record.is_named(&nic.name))
                    && let Some(record) =
                        found.iter_mut().find(|it| !is_taken(it) && is_it(nic, it))
                {
                    record.name = Some(nic.name.clone());
                }
            }
        }
        found
    }

    /// `wanted` as the VM with `config` is to have them, each with its slot and MAC address.
    pub(crate) fn bind_nics(&self, wanted: &[Nic], config: &VmConfig) -> Vec<Nic> {
        let records = self.nics_in(wanted, config);
        let mut free_slots = (0..).filter(|slot| config.get(&nic_key(*slot)).is_none());
        let mut bound = wanted.to_vec();
        for nic in &mut bound {
            if let Some(record) = records.iter().find(|record| record.is_named(&nic.name)) {
                nic.settings = self.settings_for(nic, &settings_in(config, record.slot));
                nic.slot = record.slot;
                nic.mac = nic.mac.or(Some(record.mac));
                continue;
            }
            let mut mac = self.mac_for(nic);
            // The NIC that had this name before has been renamed, and has kept the address.
            while nic.mac.is_none() && records.iter().any(|record| record.mac == mac) {
                mac = derived_mac(self.uuid, &mac.to_string());
            }
            nic.slot = free_slots.next().unwrap_or_default();
            nic.mac = Some(mac);
        }
        bound
    }

    fn settings_for(&self, nic: &Nic, present: &PropertyString) -> PropertyString {
        if self.adopted { nic.stated_over(present) } else { nic.settings_with(model_of(present)) }
    }

    /// The MAC address for a NIC that is added. If the guest knows the name, it gets that one's.
    fn mac_for(&self, nic: &Nic) -> Mac {
        let mut known = self.first_boot.iter().flat_map(|given| &given.nics);
        let known = known.find(|given| given.name == nic.name).and_then(|given| given.mac);
        nic.mac.or(known).unwrap_or_else(|| nic.named_mac(self.uuid))
    }
}

impl NicRecord {
    /// The NICs in `config`, with no names.
    pub(crate) fn all_in(config: &VmConfig) -> Vec<Self> {
        let record = |(slot, mac)| Self {
            name: None,
            slot,
            mac,
            network: network_of(&settings_in(config, slot)),
            addresses: config.cloud_init_addresses(slot),
        };
        config.macs().map(record).collect()
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.as_deref() == Some(name)
    }
}
