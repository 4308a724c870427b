//! How a VM differs from its spec, and what would put each difference right.

mod difference;
mod disks;
mod smbios;
mod values;

use std::collections::BTreeSet;

use capve_proxmox::{PropertyString, is_root_only, split_tags};

pub use self::difference::Difference;
pub(crate) use self::difference::{Fix, contrast};
use crate::{Claim, ISO_DRIVE, Managed, Vm, VmSpec};

/// One VM beside its spec.
struct Comparison<'a> {
    spec: &'a VmSpec,
    claim: &'a Claim,
    vm: &'a Vm,
    managed: Managed,
    found: Vec<Difference>,
}

impl VmSpec {
    /// How `vm` differs from this spec, which must be bound to it. Pending changes count as made.
    /// `root` tells whether the credentials are real root's.
    pub fn differences(&self, claim: &Claim, vm: &Vm, root: bool) -> Vec<Difference> {
        let managed = claim.managed.clone().unwrap_or_default();
        let mut comparison = Comparison { spec: self, claim, vm, managed, found: Vec::new() };
        comparison.settings();
        comparison.nics();
        comparison.tags();
        comparison.description();
        comparison.smbios();
        comparison.disks();
        comparison.iso();
        comparison.boot_order();
        for Difference { key, fix, .. } in &mut comparison.found {
            let value = if let Fix::Set(value) = fix { value } else { "" };
            if !root
                && [value, vm.config.get(key).unwrap_or(value)]
                    .iter()
                    .any(|it| is_root_only(key, it))
            {
                *fix = Fix::ByHand("Proxmox lets only root@pam change it".to_owned());
            }
        }
        comparison.found
    }

    /// The keys of ours whose changes wait for the VM's next start.
    pub fn pending(&self, claim: &Claim, vm: &Vm) -> Vec<String> {
        let ours = self.managed().and(&claim.managed.clone().unwrap_or_default());
        vm.pending.iter().filter(|key| ours.has(key)).cloned().collect()
    }

    /// What is still ours once `differences` are all that is left.
    pub(crate) fn still_managed(
        &self,
        claim: &Claim,
        vm: &Vm,
        differences: &[Difference],
    ) -> Managed {
        let mut earlier = claim.managed.clone().unwrap_or_default();
        let is_unsettled = |key: &str| {
            differences.iter().any(|it| it.key == key) || vm.pending.iter().any(|it| it == key)
        };
        earlier.keys.retain(|key| is_unsettled(key));
        earlier.disks.retain(|key, _| is_unsettled(key));
        let is_attached = |key: &str| vm.config.get(key).is_some();
        let listed = |key: &str| self.data_disks.iter().find(|disk| disk.key == key);
        earlier.kept.retain(|key| listed(key).is_some() || is_attached(key));
        for drive in vm.config.drives() {
            if listed(&drive.key).is_some_and(|disk| self.is_meant(disk, &drive, claim)) {
                earlier.kept.insert(drive.key);
            }
        }
        earlier.tags.retain(|_| is_unsettled("tags"));
        earlier.smbios.retain(|_| is_unsettled("smbios1"));
        earlier.and(&self.managed())
    }
}

impl Comparison<'_> {
    fn differs(&mut self, key: &str, fix: Fix) {
        self.found.push(Difference::new(key, fix, &self.vm.config));
    }

    fn set(&mut self, key: &str, value: impl ToString) {
        self.differs(key, Fix::Set(value.to_string()));
    }

    fn settings(&mut self) {
        let spec = self.spec;
        let config = &self.vm.config;
        for (key, wanted) in spec.settings.iter() {
            let wanted = match config.get(key).filter(|_| spec.is_adopted) {
                Some(present) => values::overlay(key, wanted, present),
                None => wanted.to_owned(),
            };
            if !values::are_equal(key, &wanted, config) {
                self.set(key, wanted);
            }
        }
        for key in &(&self.managed.keys - &spec.managed().keys) {
            let is_kept = [ISO_DRIVE, "boot", "description", "smbios1", "tpmstate0"]
                .contains(&&**key)
                || spec.inherited_keys.contains(&&**key)
                || spec.is_adopted;
            if !is_kept && config.get(key).is_some() {
                self.differs(key, Fix::Delete);
            }
        }
    }

    fn nics(&mut self) {
        let spec = self.spec;
        let config = &self.vm.config;
        for nic in &spec.nics {
            let key = nic.key();
            let present = config.mac(nic.slot);
            let mac = nic.mac_in(self.claim.uuid);
            let is_alike =
                config.get(&key).is_some_and(|it| values::are_equal_nics(&nic.settings, it));
            if !is_alike || present != Some(mac) {
                // In another case it is another address to Proxmox, which would unplug the NIC.
                let mac = mac.to_string();
                let parts = config.get(&key).unwrap_or_default();
                let mac = parts
                    .split([',', '='])
                    .find(|it| it.eq_ignore_ascii_case(&mac))
                    .unwrap_or(&mac);
                self.set(&key, nic.value(mac));
            }
        }
    }

    fn tags(&mut self) {
        let present = split_tags(self.vm.config.get("tags").unwrap_or_default());
        let present = Vec::from_iter(present.map(|tag| (tag.to_lowercase(), tag)));
        let wanted = self.spec.tag_set();
        let dropped = &self.managed.tags - &wanted;
        let have = BTreeSet::from_iter(present.iter().map(|(tag, _)| tag.clone()));
        if have.is_disjoint(&dropped) && wanted.is_subset(&have) {
            return;
        }
        let kept =
            present.iter().filter(|(tag, _)| !dropped.contains(tag)).map(|(_, as_it_is)| *as_it_is);
        let tags = Vec::from_iter(kept.chain(wanted.difference(&have).map(String::as_str)));
        self.differs("tags", if tags.is_empty() { Fix::Delete } else { Fix::Set(tags.join(";")) });
    }

    fn description(&mut self) {
        let is_dropped = self.managed.keys.contains("description") && !self.spec.is_adopted;
        let Some(text) = self.spec.description.as_deref().or(is_dropped.then_some("")) else {
            return;
        };
        let wanted = self.claim.owner_line_for(&self.vm.config).after(text);
        let present = self.vm.config.get("description").unwrap_or_default().trim();
        if !present.lines().map(str::trim_end).eq(wanted.lines().map(str::trim_end)) {
            self.set("description", wanted);
        }
    }

    fn iso(&mut self) {
        let wanted = &self.spec.iso;
        let drive = self.vm.config.drive(ISO_DRIVE);
        let inserted = drive.as_ref().and_then(|drive| drive.volume.as_ref());
        let holds_disk = drive.as_ref().is_some_and(|drive| !drive.is_cdrom)
            || inserted.is_some_and(|it| it.is_cloud_init());
        let fix = match wanted {
            Some(_) if holds_disk => Fix::ByHand("it holds a disk; move that".to_owned()),
            _ if holds_disk || inserted == wanted.as_ref() => return,
            Some(iso) => Fix::Set(format!("{iso},media=cdrom")),
            None if self.managed.keys.contains(ISO_DRIVE) => {
                Fix::Set("none,media=cdrom".to_owned())
            }
            None => return,
        };
        self.differs(ISO_DRIVE, fix);
    }

    /// Proxmox refuses an order that names a device which the VM lacks. The root disk counts wherever
    /// it is, and an order that would lose a disk is not written.
    fn boot_order(&mut self) {
        let config = &self.vm.config;
        let mut devices = Vec::new();
        for key in self.spec.boot_order.iter().flatten() {
            let disk = self.spec.disks().find(|disk| disk.key == *key);
            let root = disk.filter(|disk| disk.is_root());
            let moved = root.and_then(|_| self.claim.root_disk_in(config));
            match moved.or(config.get(key).map(|_| key.clone())) {
                Some(key) if !devices.contains(&key) => devices.push(key),
                None if disk.is_some() => return,
                _ => {}
            }
        }
        let order = devices.join(";");
        let present = config.get("boot").unwrap_or_default();
        if !devices.is_empty()
            && PropertyString::parse(present, "legacy").get("order") != Some(&order)
        {
            self.set("boot", format!("order={order}"));
        }
    }
}
