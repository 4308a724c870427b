//! The IP and MAC addresses that a VM has on its networks. No two of our VMs may have the same.

use std::{fmt, net::IpAddr};

use capve_proxmox::{Fingerprint, Mac, VmConfig};

use crate::{Claim, Desired, FirstBoot, Nic, NicRecord, OwnerLine, Vm};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Ip(IpAddr),
    Mac(Mac),
}

/// An address, and where it must be the only one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressUse {
    pub address: Address,
    pub site: Fingerprint,
    /// The bridge and VLAN, or `None` if they are not known, and so may be any.
    pub network: Option<String>,
    /// A pool's addresses are of one network, on whichever site or bridge.
    pub pool: Option<String>,
}

/// An address that a VM is to have, and that another has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressConflict {
    pub address: Address,
    /// Who has it, and what would free it.
    pub holder: String,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => write!(f, "address {ip}"),
            Self::Mac(mac) => write!(f, "MAC address {mac}"),
        }
    }
}

impl AddressUse {
    /// The addresses of a VM that no claim describes. `None` unless an owner line shows that CAPVE
    /// has, or had, this very VM.
    pub fn of_marked_vm(site: Fingerprint, config: &VmConfig) -> Option<Vec<Self>> {
        OwnerLine::of(config)?.uuid?;
        let nics = NicRecord::all_in(config);
        Some(uses(site, &nics, Some(&FirstBoot::default().with_addresses_of(config, &nics))))
    }

    pub fn collides_with(&self, other: &Self) -> bool {
        let may_share_network = match (&self.network, &other.network) {
            (Some(one), Some(other)) => one == other,
            _ => true,
        };
        let shares_pool = self.pool.is_some() && self.pool == other.pool;
        self.address == other.address
            && (shares_pool || (self.site == other.site && may_share_network))
    }
}

fn uses(site: Fingerprint, nics: &[NicRecord], given: Option<&FirstBoot>) -> Vec<AddressUse> {
    let mut uses = Vec::new();
    for nic in nics {
        let network = Some(nic.network.clone());
        let mac = AddressUse { address: Address::Mac(nic.mac), site, network, pool: None };
        for address in
            given.and_then(|given| given.of_nic(nic)).iter().flat_map(|guest| &guest.addresses)
        {
            uses.push(AddressUse {
                address: Address::Ip(address.ip),
                pool: address.pool.clone(),
                ..mac.clone()
            });
        }
        uses.extend(
            nic.addresses.iter().map(|ip| AddressUse { address: Address::Ip(*ip), ..mac.clone() }),
        );
        uses.push(mac);
    }
    uses
}

impl Claim {
    /// The addresses that its VM has.
    pub fn addresses(&self) -> Vec<AddressUse> {
        uses(self.site, self.nics.as_deref().unwrap_or_default(), self.first_boot.as_ref())
    }
}

impl Desired {
    /// The addresses that a person or a pool has chosen for a VM that is yet to be made, and that
    /// its claim does not have yet. A MAC address that follows from the UUID is no one else's.
    pub fn new_addresses(&self, site: Fingerprint) -> Vec<AddressUse> {
        let claimed = self.binding.claim().map(Claim::addresses).unwrap_or_default();
        let is_chosen = |address: Address| match address {
            Address::Ip(_) => true,
            Address::Mac(mac) => self.nics().iter().any(|nic| nic.mac == Some(mac)),
        };
        let mut wanted = self.addresses(site, None);
        wanted.retain(|it| is_chosen(it.address) && !claimed.contains(it));
        wanted
    }

    /// The addresses that its VM, which is `vm` if it exists, is to have on `site`.
    pub fn addresses(&self, site: Fingerprint, vm: Option<&Vm>) -> Vec<AddressUse> {
        let claim = self.binding.claim();
        let vm = self.made_vm(vm);
        let mut nics = self.planned_nics();
        if let (Some(claim), Some(vm)) = (claim, vm) {
            let spec = self.synced_spec().filter(|it| it.corrects() || !self.binding.has_run());
            nics = match spec {
                Some(spec) if !spec.nics.is_empty() => {
                    let bound = claim.bind_nics(&spec.nics, &vm.config);
                    let record = |nic: &Nic| NicRecord {
                        addresses: vm.config.cloud_init_addresses(nic.slot),
                        ..nic.record(claim.uuid)
                    };
                    bound.iter().map(record).collect()
                }
                _ => claim.nics_in(self.nics(), &vm.config),
            };
        }
        uses(site, &nics, self.first_boot_for(&nics, vm).as_ref())
    }
}
