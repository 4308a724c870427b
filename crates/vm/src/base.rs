//! The base templates that we build from images, to make clones of.

use capve_proxmox::{
    InvalidValue, NodeName, Params, Power, PropertyString, StorageId, VmConfig, VmId, VolumeId,
};
use capve_scheduler::DEFAULT_VMIDS;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{ImageId, ROOT_DISK, Vm};

const STAMP: &str = "capve-base:";
/// The lines that a base of a prepared image has besides.
const KUBERNETES_VERSION: &str = "capve-kubernetes:";
const BUILT_BY: &str = "capve-built-by:";
const COPY_FOR: &str = "capve-copy-for:";
/// How many VMIDs a base may have. Strangers, bases on dead nodes, and those of other pools take some.
const SLOTS: u32 = 256;

/// The base of one image on one storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Base {
    pub installation: String,
    pub image: ImageId,
    pub storage: StorageId,
    /// The node that has the base, or `None` on a shared storage.
    pub node: Option<NodeName>,
}

/// Where the disk of a base comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provenance {
    /// The file of an image.
    File,
    /// The builder with this UUID.
    Builder(Uuid),
    /// Another base of the same prepared image.
    Copy,
}

/// What a VM on one of a base's VMIDs is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BaseState {
    Ready,
    /// The VM has its disk, and is yet to be made a template.
    Imported,
    /// The VM is a copy that is still on its original's node.
    Away,
    /// The VM counts as a template, and its disk allows no linked clones.
    Broken,
    /// The VM is being made or destroyed, and may be anyone's.
    Unknown,
    /// The VM is a stranger's, or someone has changed it.
    Foreign,
}

impl Base {
    pub const NAME_PREFIX: &str = "capve-base-";

    /// Clones inherit it, which shows what they were really made from.
    pub fn key(&self) -> String {
        hex::encode(&self.digest()[..16])
    }

    /// The VMIDs that the base may have, which follow from what it is. So it is found with no
    /// record of it, a repeated create makes no second one, and whoever cannot see it cannot put
    /// another in its place.
    pub fn vmids(&self) -> impl Iterator<Item = VmId> + use<> {
        let start = DEFAULT_VMIDS.start;
        let count = DEFAULT_VMIDS.len() as u32;
        let [.., a, b, c] = self.digest();
        let first = u32::from_be_bytes([0, a, b, c]);
        (0..SLOTS).filter_map(move |slot| VmId::try_from(start + (first + slot) % count).ok())
    }

    fn digest(&self) -> [u8; 32] {
        let Self { installation, image, storage, node } = self;
        let node = node.as_ref().map_or("", NodeName::as_str);
        Sha256::digest(format!("{installation}\n{image}\n{storage}\n{node}")).into()
    }

    /// The name of every base that `installation` has of `image`.
    pub fn name_of(installation: &str, image: &ImageId) -> String {
        format!("{}{installation}-{image}", Self::NAME_PREFIX)
    }

    /// The config of a new base with a copy of `volume`. It has no NIC, and is never started.
    /// `origin` says where the image is from.
    pub fn config(
        &self,
        volume: &VolumeId,
        origin: &str,
        provenance: Provenance,
        kubernetes_version: Option<&str>,
    ) -> Result<Params, InvalidValue> {
        let disk = PropertyString::new().with("file", format!("{}:0", self.storage))?;
        let mut notes = format!(
            "CAPVE makes clones of this copy of {origin}, and removes it once it is unused.\n\n{STAMP} {}",
            self.installation
        );
        match provenance {
            Provenance::File => {}
            Provenance::Builder(uuid) => notes += &format!("\n{BUILT_BY} {uuid}"),
            Provenance::Copy => notes += &format!("\n{COPY_FOR} {}", self.place()),
        }
        if let Some(version) = kubernetes_version {
            notes += &format!("\n{KUBERNETES_VERSION} {version}");
        }
        Ok(Params::new()
            .with("name", Self::name_of(&self.installation, &self.image))
            .with("description", notes)
            .with("smbios1", PropertyString::new().with("sku", self.key())?)
            .with(ROOT_DISK, disk.with("import-from", volume)?))
    }

    fn place(&self) -> &str {
        self.node.as_ref().map_or(self.storage.as_str(), NodeName::as_str)
    }

    pub fn judge(&self, vm: &Vm) -> BaseState {
        let is_template = vm.config.is_set("template");
        let is_in_place = self.node.as_ref().is_none_or(|node| *node == vm.node);
        let is_on_its_way = !is_template && line(&vm.config, COPY_FOR) == Some(self.place());
        let is_intact = vm.config.smbios("sku") == Some(self.key())
            && Self::stamped_on(&vm.config) == Some(&self.installation)
            && (is_in_place || is_on_its_way);
        let disk = Self::lone_disk(vm).filter(|disk| is_intact && disk.storage == self.storage);
        match (disk, is_template, vm.config.get("lock")) {
            (None, _, Some("create" | "destroyed")) => BaseState::Unknown,
            (None, ..) => BaseState::Foreign,
            (Some(disk), true, _) if disk.is_base() => BaseState::Ready,
            (Some(_), true, _) => BaseState::Broken,
            (Some(_), false, _) if is_in_place => BaseState::Imported,
            (Some(_), false, _) => BaseState::Away,
        }
    }

    /// Where the disk of the base with `config` comes from.
    pub fn provenance(config: &VmConfig) -> Provenance {
        match (line(config, BUILT_BY), line(config, COPY_FOR)) {
            (Some(uuid), _) => Provenance::Builder(uuid.parse().unwrap_or_default()),
            (None, Some(_)) => Provenance::Copy,
            (None, None) => Provenance::File,
        }
    }

    /// The version that the base with `config` was prepared for.
    pub fn kubernetes_version(config: &VmConfig) -> Option<&str> {
        line(config, KUBERNETES_VERSION)
    }

    /// The installation and the image that a VM's name gives, if it is named as bases are.
    pub fn named(name: &str) -> Option<(&str, ImageId)> {
        Some((name.strip_prefix(Self::NAME_PREFIX)?.rsplit_once('-')?.0, ImageId::ending(name)?))
    }

    /// The installation that built it.
    pub fn stamped_on(config: &VmConfig) -> Option<&str> {
        line(config, STAMP)
    }

    /// The disk that destroying `vm` would free, if that is `installation`'s base of `image`, as it
    /// was built. A person's clone of a base has another VMID.
    pub fn collectable(vm: &Vm, installation: &str, image: &ImageId) -> Option<VolumeId> {
        Self::disk_of(vm, installation, image).filter(|_| !vm.config.is_set("protection"))
    }

    /// The disk of `vm`, if that is a base of `image` which has been made a template.
    pub fn finished_disk(vm: &Vm, installation: &str, image: &ImageId) -> Option<VolumeId> {
        Self::disk_of(vm, installation, image).filter(|_| vm.config.is_set("template"))
    }

    fn disk_of(vm: &Vm, installation: &str, image: &ImageId) -> Option<VolumeId> {
        let disk = Self::lone_disk(vm)?;
        let destination = line(&vm.config, COPY_FOR).and_then(|node| node.parse().ok());
        let is_base = [None, Some(vm.node.clone()), destination].into_iter().any(|node| {
            let installation = installation.to_owned();
            let image = image.clone();
            let base = Self { installation, image, storage: disk.storage.clone(), node };
            base.vmids().any(|vmid| vmid == vm.vmid) && base.judge(vm) != BaseState::Foreign
        });
        is_base.then_some(disk)
    }

    fn lone_disk(vm: &Vm) -> Option<VolumeId> {
        let is_alone = vm.power == Power::Stopped && vm.config.drives().count() == 1;
        vm.config.drive(ROOT_DISK)?.volume.filter(|_| is_alone)
    }
}

/// The rest of the line of the notes that starts with `mark`.
fn line<'a>(config: &'a VmConfig, mark: &str) -> Option<&'a str> {
    config.get("description")?.lines().find_map(|line| Some(line.strip_prefix(mark)?.trim()))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn base() -> Base {
        let image = ImageId::new("a", None, 0);
        Base {
            installation: "ours".into(),
            image,
            storage: "lvm".parse().unwrap(),
            node: "pve1".parse().ok(),
        }
    }

    pub fn vm(changes: &[(&str, &str)]) -> Vm {
        vm_from(Provenance::File, changes)
    }

    pub fn vm_from(provenance: Provenance, changes: &[(&str, &str)]) -> Vm {
        let volume = "s1:import/a.raw".parse().unwrap();
        let built = base().config(&volume, "a", provenance, None).unwrap();
        let made = [(ROOT_DISK, "lvm:base-1-disk-0"), ("template", "1")];
        let config = built.iter().chain(made).chain(changes.iter().copied()).collect();
        Vm {
            vmid: base().vmids().next().unwrap(),
            node: "pve1".parse().unwrap(),
            config,
            power: Power::Stopped,
            pending: Vec::new(),
        }
    }

    #[test]
    fn only_an_untouched_base_of_this_installation_is_used_or_collected() {
        let unconverted = (ROOT_DISK, "lvm:vm-1-disk-0");
        for (vm, state) in [
            (vm(&[]), BaseState::Ready),
            (vm(&[unconverted]), BaseState::Broken),
            (vm(&[unconverted, ("template", "0")]), BaseState::Imported),
            (vm(&[("description", "capve-base: theirs")]), BaseState::Foreign),
            (vm(&[("smbios1", "sku=other")]), BaseState::Foreign),
            (vm(&[("unused0", "lvm:vm-1-disk-1")]), BaseState::Foreign),
            (vm(&[(ROOT_DISK, "zfs:base-1-disk-0")]), BaseState::Foreign),
            (Vm { power: Power::Running, ..vm(&[]) }, BaseState::Foreign),
            (Vm { node: "pve2".parse().unwrap(), ..vm(&[]) }, BaseState::Foreign),
        ] {
            assert_eq!(base().judge(&vm), state, "{vm:?}");
            assert_eq!(
                Base::collectable(&vm, "ours", &base().image).is_some(),
                state != BaseState::Foreign
            );
        }
        for kept in [vm(&[("protection", "1")]), Vm { vmid: "100".parse().unwrap(), ..vm(&[]) }] {
            assert_eq!(Base::collectable(&kept, "ours", &base().image), None);
        }
    }

    /// Users have bases of these names and numbers, which later releases must find.
    #[test]
    fn a_base_keeps_its_name_key_and_vmid() {
        let vm = vm(&[]);
        assert_eq!(Base::named(vm.config.get("name").unwrap()), Some(("ours", base().image)));
        assert_eq!((vm.vmid.get(), &*base().key()), (144583, "7aa24c471d83f71afeb8c329de6d1095"));
    }
}
