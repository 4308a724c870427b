//! The line in a VM's notes that says whose it is.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use capve_proxmox::VmConfig;
use uuid::Uuid;

use crate::{Claim, Identity, Owner, identity::CLONE_MARK, nic::nic_key};

const OWNED: &str = "capve-owner:";
const RELEASED: &str = "capve-released:";
const ADOPTED: &str = "adopted";

/// A line such as `capve-owner: ProxmoxVM/infra/lb-1 installation=3f2a uuid=0b5f...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnerLine {
    /// The object's kind, namespace and name.
    pub owner: String,
    /// The owner's installation. A line of the first release has neither this nor `uuid`.
    pub installation: Option<String>,
    /// The UUID of the VM that the line was written for. Proxmox copies notes to VMs with other
    /// UUIDs.
    pub uuid: Option<Uuid>,
    /// The static addresses that the guest was given, by the NIC's slot, as in `net0=192.0.2.5`.
    /// Proxmox cannot show a seed, so only this tells them once the claim has gone.
    pub addresses: BTreeMap<usize, Vec<IpAddr>>,
    pub is_adopted: bool,
    /// Whether the owner has gone, and left the VM to stay.
    pub is_released: bool,
}

impl OwnerLine {
    /// The line in a VM's notes. The last one counts, so the user's own text cannot forge it.
    pub fn in_notes(config: &VmConfig) -> Option<Self> {
        config.get("description")?.lines().rev().find_map(Self::parse)
    }

    /// The line in a VM's notes, unless it was written for the VM that this one is a copy of.
    pub fn of(config: &VmConfig) -> Option<Self> {
        let line = Self::in_notes(config)?;
        (line.uuid.is_none() || line.uuid == Identity::uuid_of(config)).then_some(line)
    }

    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let is_released = match words.next()? {
            OWNED => false,
            RELEASED => true,
            _ => return None,
        };
        let owner = words.next()?.to_owned();
        let value = |key| words.clone().find_map(|word| word.strip_prefix(key));
        Some(Self {
            owner,
            installation: value("installation=").map(String::from),
            uuid: value("uuid=").and_then(|uuid| uuid.parse().ok()),
            addresses: words.clone().filter_map(parse_addresses).collect(),
            is_adopted: words.clone().any(|word| word == ADOPTED),
            is_released,
        })
    }

    /// `text`, and this line after it.
    pub fn after(&self, text: &str) -> String {
        format!("{}\n\n{self}", text.trim_end()).trim_start().to_owned()
    }

    /// A VM's notes, with this line in the place of all earlier lines of ours.
    pub(crate) fn written_to(&self, config: &VmConfig) -> String {
        self.after(&Self::other_text(config))
    }

    /// A VM's notes, less all lines of ours.
    pub(crate) fn other_text(config: &VmConfig) -> String {
        let lines = config.get("description").unwrap_or_default().lines();
        let is_ours = |line: &&str| Self::parse(line).is_some() || line.starts_with(CLONE_MARK);
        Vec::from_iter(lines.filter(|line| !is_ours(line))).join("\n")
    }

    pub fn is_of_namespace(&self, namespace: &str) -> bool {
        self.owner.parse().is_ok_and(|owner: Owner| owner.namespace == namespace)
    }

    /// Whose the VM is, for a message.
    pub fn describe_owner(&self) -> String {
        match &self.installation {
            Some(installation) => format!("{} of installation {installation}", self.owner),
            None => self.owner.clone(),
        }
    }
}

fn parse_addresses(word: &str) -> Option<(usize, Vec<IpAddr>)> {
    let (slot, list) = word.strip_prefix("net")?.split_once('=')?;
    let addresses = list.split(',').map(|address| address.parse().ok());
    Some((slot.parse().ok()?, addresses.collect::<Option<_>>()?))
}

impl fmt::Display for OwnerLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.is_released { RELEASED } else { OWNED }, self.owner)?;
        if let Some(installation) = &self.installation {
            write!(f, " installation={installation}")?;
        }
        if let Some(uuid) = self.uuid {
            write!(f, " uuid={uuid}")?;
        }
        for (slot, addresses) in &self.addresses {
            let list = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(",");
            write!(f, " {}={list}", nic_key(*slot))?;
        }
        if self.is_adopted {
            write!(f, " {ADOPTED}")?;
        }
        Ok(())
    }
}

impl Claim {
    /// The line that this claim's VM is to have.
    pub fn owner_line(&self) -> OwnerLine {
        let mut addresses = BTreeMap::new();
        for nic in self.nics.iter().flatten() {
            let given = self.first_boot.as_ref().and_then(|given| given.of_nic(nic));
            if let Some(given) = given.filter(|given| !given.addresses.is_empty()) {
                addresses.insert(nic.slot, given.ips());
            }
        }
        OwnerLine {
            owner: self.owner.to_string(),
            installation: Some(self.installation.clone()),
            uuid: Some(self.uuid),
            addresses,
            is_adopted: self.adopted,
            is_released: false,
        }
    }

    /// The owner line of a VM that exists. It keeps its addresses until the claim has them.
    pub(crate) fn owner_line_for(&self, config: &VmConfig) -> OwnerLine {
        match OwnerLine::of(config) {
            Some(present) if self.first_boot.is_none() => {
                OwnerLine { addresses: present.addresses, ..self.owner_line() }
            }
            _ => self.owner_line(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::CloneMark;

    /// Users' VMs have these lines. Never change them here: add the next form beside them.
    const FORMS: [&str; 3] = [
        "capve-owner: K/ns/name",
        "capve-owner: K/ns/name installation=a1 uuid=0b5f6e0a-1111-4222-8333-444455556666 adopted",
        "capve-released: K/ns/name installation=a1 uuid=0b5f6e0a-1111-4222-8333-444455556666 net0=192.0.2.5,2001:db8::5 net2=192.0.2.6",
    ];

    #[test]
    fn each_form_is_read_whole_whatever_is_typed_after_it() {
        for form in FORMS {
            let config =
                VmConfig::from_iter([("description", format!("{form} hands off\nthanks"))]);
            assert_eq!(OwnerLine::in_notes(&config).unwrap().to_string(), form);
        }
    }

    #[test]
    fn a_line_that_was_copied_to_another_vm_does_not_count() {
        let on = |uuid| {
            let smbios = format!("uuid={uuid}-1111-4222-8333-444455556666");
            OwnerLine::of(&VmConfig::from_iter([("description", FORMS[1]), ("smbios1", &smbios)]))
        };
        assert!(on("0b5f6e0a").is_some() && on("99999999").is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_text_hides_or_forges_the_line(text in "(capve-(owner|released): K/evil/x|capve-clone: 0{32}|\n|\r| |é){0,5}") {
            let line = OwnerLine::parse(FORMS[1]).unwrap();
            let config = VmConfig::from_iter([("description", line.after(&text))]);
            prop_assert_eq!(CloneMark::on(&config), None);
            prop_assert_eq!(OwnerLine::in_notes(&config), Some(line));
        }
    }
}
