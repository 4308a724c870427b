//! The decisions about base templates and downloaded images.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use capve_proxmox::{NodeName, Upid, VolumeId};
use serde::{Deserialize, Serialize};

use crate::{Base, BaseState, ImageId, Origin, Provenance, Vm};

/// The one thing to do next with a VM that is a base, or is to become one.
#[derive(Clone, Debug, PartialEq)]
pub enum BaseStep {
    /// Wait for this task, which builds or destroys it.
    Wait(Upid),
    MakeTemplate,
    /// Migrate it to the node that it was copied for.
    Migrate(NodeName),
    /// Leave it to its builder, which alone can tell whether its disk is sound.
    AwaitBuilder,
    /// Destroy it, so that it can be built again.
    Destroy,
    Use(Origin),
}

/// Who wants a base, and where.
#[derive(Clone, Copy, Debug)]
pub struct BaseUse {
    /// Where the one who asks would get the disk from. A builder asks only while its disk is proven.
    pub provenance: Provenance,
    /// Whether the storage has linked clones. If not, no template's disk is a base volume.
    pub can_link: bool,
}

/// The next step for `vm`, which has one of `base`'s VMIDs and on which `task` may be running.
/// `None` means that it is not proven to be that base, and is left alone.
pub fn plan_base(base: &Base, vm: &Vm, task: Option<Upid>, wanted: BaseUse) -> Option<BaseStep> {
    match (base.judge(vm), task) {
        (BaseState::Foreign, _) | (BaseState::Unknown, None) => None,
        (_, Some(task)) => Some(BaseStep::Wait(task)),
        (BaseState::Away, None) => base.node.clone().map(BaseStep::Migrate),
        (BaseState::Imported, None) => {
            Some(match (Base::provenance(&vm.config), wanted.provenance) {
                (found, own) if found == own => BaseStep::MakeTemplate,
                (Provenance::Builder(_), Provenance::Builder(_)) => BaseStep::Destroy,
                (Provenance::Builder(_), _) => BaseStep::AwaitBuilder,
                _ => BaseStep::MakeTemplate,
            })
        }
        (BaseState::Broken, None) if wanted.can_link => Some(BaseStep::Destroy),
        (BaseState::Ready | BaseState::Broken, None) => Some(BaseStep::Use(Origin::Clone {
            node: vm.node.clone(),
            vmid: vm.vmid,
            full: false,
            format: None,
            key: Some(base.key()),
        })),
    }
}

/// Whether `vm` may be destroyed as `installation`'s base of the unused `image`. `volumes` are all
/// the disks on the storage of its own.
pub fn may_collect_base(
    vm: &Vm,
    installation: &str,
    image: &ImageId,
    volumes: &[VolumeId],
) -> bool {
    let Some(disk) = Base::collectable(vm, installation, image) else { return false };
    let linked_clone_prefix = format!("{}/", disk.name);
    !volumes.iter().any(|volume| volume.name.starts_with(&linked_clone_prefix))
}

/// The images that are looked after, each with the time since which nothing has named it, in seconds
/// since 1970. Annotations store this type: its serialized form must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageLedger(BTreeMap<ImageId, Option<u64>>);

impl ImageLedger {
    pub fn images(&self) -> impl Iterator<Item = &ImageId> {
        self.0.keys()
    }

    /// This ledger with the images that were `found` added, as of `now`, when those in `used` are named.
    pub fn updated(&self, found: &BTreeSet<ImageId>, used: &BTreeSet<ImageId>, now: u64) -> Self {
        let mut updated = Self::default();
        for image in self.images().chain(found) {
            let unused_since = self.0.get(image).copied().flatten().unwrap_or(now);
            let entry = if used.contains(image) { None } else { Some(unused_since) };
            updated.0.insert(image.clone(), entry);
        }
        updated
    }

    /// The images whose files and bases are to be removed.
    pub fn due(&self, retention: Duration, now: u64) -> BTreeSet<ImageId> {
        let mut due = BTreeSet::new();
        for (image, unused_since) in &self.0 {
            if unused_since.is_some_and(|since| now.saturating_sub(since) >= retention.as_secs()) {
                due.insert(image.clone());
            }
        }
        due
    }

    pub fn remove(&mut self, gone: &BTreeSet<ImageId>) {
        self.0.retain(|image, _| !gone.contains(image));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        ROOT_DISK,
        base::tests::{base, vm, vm_from},
    };

    const UNCONVERTED: (&str, &str) = (ROOT_DISK, "lvm:vm-1-disk-0");
    const OF_FILE: BaseUse = BaseUse { provenance: Provenance::File, can_link: true };

    #[test]
    fn only_its_own_builder_finishes_a_prepared_base() {
        let [own, other] = [1, 2].map(|id| Provenance::Builder(uuid::Uuid::from_u128(id)));
        let imported = vm_from(own, &[UNCONVERTED, ("template", "0")]);
        let step =
            |provenance| plan_base(&base(), &imported, None, BaseUse { provenance, ..OF_FILE });
        assert_eq!(step(own), Some(BaseStep::MakeTemplate));
        assert_eq!(step(other), Some(BaseStep::Destroy));
        assert_eq!(step(Provenance::Copy), Some(BaseStep::AwaitBuilder));
        assert_eq!(Base::finished_disk(&imported, "ours", &base().image), None);
    }

    #[test]
    fn only_an_unfinished_copy_is_migrated_and_it_can_be_collected_on_its_way() {
        let away = |provenance, template| Vm {
            node: "pve2".parse().unwrap(),
            ..vm_from(provenance, &[UNCONVERTED, ("template", template)])
        };
        let step = |vm| plan_base(&base(), &vm, None, OF_FILE);
        assert_eq!(step(away(Provenance::Copy, "0")), base().node.map(BaseStep::Migrate));
        assert_eq!(step(away(Provenance::Copy, "1")), None);
        assert_eq!(step(away(Provenance::File, "0")), None);
        assert!(may_collect_base(&away(Provenance::Copy, "0"), "ours", &base().image, &[]));
    }

    #[test]
    fn only_our_own_broken_base_is_destroyed_and_never_under_a_task() {
        let step = |changes: &[(&str, &str)]| plan_base(&base(), &vm(changes), None, OF_FILE);
        assert!(matches!(step(&[]), Some(BaseStep::Use(Origin::Clone { full: false, .. }))));
        assert_eq!(step(&[UNCONVERTED, ("template", "0")]), Some(BaseStep::MakeTemplate));
        assert_eq!(step(&[UNCONVERTED]), Some(BaseStep::Destroy));
        assert_eq!(step(&[UNCONVERTED, ("description", "capve-base: theirs")]), None);
        assert_eq!(step(&[UNCONVERTED, ("smbios1", ""), ("lock", "create")]), None);

        let task: Upid =
            "UPID:pve1:00000001:00000002:00000003:qmtemplate:1:a@pve:".parse().unwrap();
        let busy = plan_base(&base(), &vm(&[UNCONVERTED]), Some(task.clone()), OF_FILE);
        assert_eq!(busy, Some(BaseStep::Wait(task)));
    }

    #[test]
    fn a_base_with_a_linked_clone_is_not_collected() {
        let may_collect = |other: &str| {
            let volumes = ["lvm:base-1-disk-0".parse().unwrap(), other.parse().unwrap()];
            may_collect_base(&vm(&[]), "ours", &base().image, &volumes)
        };
        assert!(may_collect("lvm:base-11-disk-0/vm-2-disk-0"));
        assert!(!may_collect("lvm:base-1-disk-0/vm-2-disk-0"));
        assert!(!may_collect_base(&vm(&[]), "theirs", &base().image, &[]));
    }

    #[test]
    fn the_retention_starts_over_whenever_an_image_is_used() {
        let (image, none) = (BTreeSet::from([base().image]), BTreeSet::new());
        let retention = Duration::from_secs(100);
        let unused = ImageLedger::default().updated(&image, &none, 10).updated(&none, &none, 50);
        assert_eq!(unused.due(retention, 109), none);
        assert_eq!(unused.due(retention, 110), image);
        let used = unused.updated(&none, &image, 60);
        assert_eq!(used.due(retention, 1000), none);
        assert_eq!(used.updated(&none, &none, 70).due(retention, 169), none);
    }

    /// Users have stored this format. Never change it here: add the next one beside it.
    #[test]
    fn format_1_of_the_ledger_opens_whole() {
        let stored = json!({"ab".repeat(12): null, "cd".repeat(12): 5});
        assert_eq!(json!(serde_json::from_value::<ImageLedger>(stored.clone()).unwrap()), stored);
    }
}
