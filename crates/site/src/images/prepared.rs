//! Gets a prepared image from its builder into a base, and from there to other nodes and storages.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_proxmox::{NodeName, StorageKind, VolumeId};
use capve_scheduler::{NoFit, Node, Storages};
use capve_vm::{Base, Build, ImageId, NewVm, Origin, PreparedImage, Provenance, Vm};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Images, Readiness,
    bases::{BaseRequest, BaseSource, PRESENCE_TTL},
    format_of_copy, may_link,
};
use crate::{
    Wake,
    error::{Error, SourceError},
    intervals::POLL_INTERVAL,
    tasks::Task,
};

/// A copy for another node takes room on its original's until it has been migrated.
const COPIES_AT_ONCE: usize = 2;

#[derive(Default)]
pub struct Prepared {
    /// When a base of each installation's image was last seen.
    seen: Mutex<HashMap<(String, ImageId), Instant>>,
    /// The tasks that copy or migrate a base.
    pub copying: tokio::sync::Mutex<Vec<Arc<Task>>>,
}

/// A builder whose disk is proven to hold the prepared `image`.
pub struct Builder<'a> {
    pub build: &'a Build,
    pub image: ImageId,
    pub vm: &'a Vm,
    pub disk: &'a VolumeId,
    pub pool: Option<String>,
    /// The image that it was made from, for the base's notes.
    pub original: String,
}

/// What a base of a prepared image can be copied from just now.
pub enum Original {
    Disk(NodeName, VolumeId),
    /// Each original's node has enough to do, such as this task.
    Busy(Arc<Task>),
}

impl Images {
    /// Whether a node that is up has a base of the prepared `image`. A no is at most `max_age` old.
    pub async fn is_prepared(
        &self,
        installation: &str,
        image: &ImageId,
        max_age: Duration,
    ) -> Result<bool, Error> {
        let key = (installation.to_owned(), image.clone());
        self.prepared.seen.lock().retain(|_, at| at.elapsed() < PRESENCE_TTL);
        if self.prepared.seen.lock().contains_key(&key) {
            return Ok(true);
        }
        let is_prepared =
            self.finished_base(installation, image, max_age, |_| Some(())).await?.is_some();
        if is_prepared {
            self.prepared.seen.lock().insert(key, Instant::now());
        }
        Ok(is_prepared)
    }

    /// Makes the first base of a prepared image, on its builder's node and storage.
    pub async fn publish(&self, builder: &Builder<'_>, wake: &Wake) -> Result<Readiness, Error> {
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let (node, storage) = (&builder.vm.node, &builder.disk.storage);
        let base = Base {
            installation: builder.build.installation.clone(),
            image: builder.image.clone(),
            storage: storage.clone(),
            node: (!inventory.is_shared(storage)).then(|| node.clone()),
        };
        let mut entries = inventory.storages.iter().filter(|entry| entry.storage == *storage);
        let request = BaseRequest {
            source: BaseSource::Builder(builder),
            node,
            pool: builder.pool.as_ref(),
            can_link: entries.any(|entry| entry.kind != StorageKind::Plain),
        };
        self.provide_base(&base, request, wake).await
    }

    /// A clone of the base of `image` on the disk's storage, which is made from another if it is missing.
    pub(super) async fn clone_prepared(
        &self,
        image: &PreparedImage,
        new_vm: &NewVm,
        node: &Node,
        storages: &Storages,
        wake: &Wake,
    ) -> Result<Readiness, Error> {
        let no_fit = |why| NoFit::Node(vec![(node.name.clone(), why)]);
        let storage = node.named_storage(&storages.disk).map_err(no_fit)?;
        if !self.reader.may_clone().await? {
            return Err(SourceError::MayNotClone.into());
        }
        let base = Base {
            installation: new_vm.installation.clone(),
            image: image.id.clone(),
            storage: storage.id.clone(),
            node: (!storage.shared).then(|| node.name.clone()),
        };
        let request = BaseRequest {
            source: BaseSource::Copy(image),
            node: &node.name,
            pool: new_vm.pool.as_ref(),
            can_link: storage.kind != StorageKind::Plain,
        };
        let mut readiness = self.provide_base(&base, request, wake).await?;
        if let Readiness::Ready(Origin::Clone { full, format, .. }) = &mut readiness
            && !may_link(new_vm, new_vm.request.storages.clone_mode, storage)
        {
            *full = true;
            *format = format_of_copy(new_vm, None, node, storages);
        }
        Ok(readiness)
    }

    /// A finished base that `base` can be copied from. Proxmox copies a disk only on its VM's node,
    /// so that must have the storage too. `copying` has the tasks that are under way.
    pub(super) async fn original_for(
        &self,
        base: &Base,
        copying: &[Arc<Task>],
    ) -> Result<Original, Error> {
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let tasks_on = |node: &NodeName| {
            Vec::from_iter(copying.iter().filter(|task| task.upid.node == *node).cloned())
        };
        let rank = |node: &NodeName| {
            let mut storages = inventory.storages.iter();
            let has_storage =
                storages.any(|it| it.node == *node && it.storage == base.storage && it.is_active());
            let must_migrate = base.node.as_ref().is_some_and(|own| own != node);
            has_storage.then(|| (must_migrate, tasks_on(node).len()))
        };
        let found =
            self.finished_base(&base.installation, &base.image, POLL_INTERVAL, rank).await?;
        let (node, disk) = found.ok_or(SourceError::Unprepared)?;
        let held = self.reader.permissions().await?;
        if base.node.as_ref().is_some_and(|own| *own != node)
            && !held.allows_on_own_vms("VM.Migrate")
        {
            return Err(SourceError::MayNotMigrate.into());
        }
        let mut tasks = tasks_on(&node);
        Ok(match tasks.len() >= COPIES_AT_ONCE {
            true => Original::Busy(tasks.swap_remove(0)),
            false => Original::Disk(node, disk),
        })
    }

    /// The node and the disk of a finished base of `image`, on the node with the lowest `rank`.
    async fn finished_base<R: Ord>(
        &self,
        installation: &str,
        image: &ImageId,
        max_age: Duration,
        rank: impl Fn(&NodeName) -> Option<R>,
    ) -> Result<Option<(NodeName, VolumeId)>, Error> {
        let inventory = self.reader.inventory(max_age).await?;
        let name = Base::name_of(installation, image);
        let mut candidates = Vec::from_iter(inventory.vms_called(&name));
        // For some seconds a new VM is listed with no name, or as `VM <vmid>`.
        let nameless = inventory.vms_named(None).chain(inventory.vms_named(Some("VM ")));
        candidates.extend(nameless.filter(|vm| {
            let mut storages = inventory.storages.iter().filter(|it| it.node == vm.node);
            storages.any(|entry| {
                let (installation, image) = (installation.to_owned(), image.clone());
                let node = (!entry.shared).then(|| entry.node.clone());
                let base = Base { installation, image, storage: entry.storage.clone(), node };
                base.vmids().any(|vmid| vmid == vm.vmid)
            })
        }));
        candidates.retain(|vm| inventory.is_online(&vm.node) && rank(&vm.node).is_some());
        candidates.sort_by_key(|vm| rank(&vm.node));

        let mut failure = None;
        for listed in candidates {
            let read = self.reader.read_vm(&listed.node, listed.vmid);
            match self.reader.unresponsive_nodes.unless_unresponsive(&listed.node, read).await {
                Ok(Some(vm)) if let Some(disk) = Base::finished_disk(&vm, installation, image) => {
                    return Ok(Some((vm.node, disk)));
                }
                Ok(_) => {}
                Err(error) => failure = Some(error),
            }
        }
        // A read that has failed is no reason to build the image again.
        failure.map_or(Ok(None), |error| Err(error.into()))
    }
}

impl Builder<'_> {
    pub(super) fn provenance(&self) -> Provenance {
        Provenance::Builder(self.vm.config.uuid().unwrap_or_default())
    }
}
