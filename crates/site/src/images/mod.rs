//! Gets the source of a root disk ready, and decides between a copy and a clone.

mod bases;
mod collection;
mod copies;
mod downloads;
mod prepared;

use std::sync::Arc;

use capve_proxmox::{NodeName, Power, StorageKind, VolumeId};
use capve_scheduler::{CloneMode, NoFit, Node, SourceCopy, Storage, Storages};
use capve_vm::{Base, ImageId, Inherited, NewVm, Origin, Source, TemplateSelector};

pub use self::prepared::Builder;
use self::{
    bases::{BaseRequest, BaseSource, Bases},
    copies::Copies,
    downloads::{Downloads, Fetch},
    prepared::Prepared,
};
use crate::{
    Wake,
    error::{Error, Operation, SourceError},
    reader::Reader,
    shared::Shared,
    tasks::TaskWatcher,
};

/// Whether a source is ready. If not, the caller is woken when the operation ends.
pub enum Readiness {
    Ready(Origin),
    /// The source waits for this operation, with the percentage that is done if that is known.
    Awaiting(Operation, Option<u8>),
}

/// The images, base templates and users' templates of one site.
pub struct Images {
    reader: Arc<Reader>,
    tasks: TaskWatcher,
    shared: Arc<Shared>,
    downloads: Downloads,
    bases: Bases,
    copies: Copies,
    prepared: Prepared,
}

impl Images {
    pub(crate) fn new(reader: Arc<Reader>, tasks: TaskWatcher, shared: Arc<Shared>) -> Self {
        Self {
            reader,
            tasks,
            shared,
            downloads: Downloads::default(),
            bases: Bases::default(),
            copies: Copies::default(),
            prepared: Prepared::default(),
        }
    }

    /// Gets the source of `new_vm` ready on `node`, where it has `storages`.
    pub async fn prepare(
        &self,
        new_vm: &NewVm,
        storages: &Storages,
        node: &Node,
        wake: &Wake,
    ) -> Result<Readiness, Error> {
        let no_fit = |why| Error::NoFit(NoFit::Node(vec![(node.name.clone(), why)]));
        let (file, id) = match &new_vm.source {
            Source::Download(image) => (image.volume(&storages.image), &image.id),
            Source::Volume(volume, id) => (volume.clone(), id),
            Source::Prepared(image) => {
                return self.clone_prepared(image, new_vm, node, storages, wake).await;
            }
            Source::Blank(_) => return Ok(Readiness::Ready(Origin::Blank)),
            Source::Template(selector) => {
                let copies = self.copies_of(&new_vm.source).await?.unwrap_or_default();
                let copy = SourceCopy::choose(&copies, node).map_err(no_fit)?;
                return self
                    .origin_of_template(selector, copy, new_vm, node, storages)
                    .await
                    .map(Readiness::Ready);
            }
        };
        match self.base_for(new_vm, id, node, storages).await? {
            Some(base) => {
                let request = BaseRequest {
                    source: BaseSource::File(&new_vm.source, &file),
                    node: &node.name,
                    pool: new_vm.pool.as_ref(),
                    can_link: true,
                };
                self.provide_base(&base, request, wake).await
            }
            None => Ok(match self.fetch(&new_vm.source, &node.name, &file, wake).await? {
                Fetch::Done => Readiness::Ready(Origin::Import {
                    format: format_of_copy(new_vm, Some(&file), node, storages),
                    volume: file,
                    inherited: Inherited::default(),
                }),
                Fetch::UnderWay(percent) => Readiness::Awaiting(Operation::Download, percent),
            }),
        }
    }

    /// Downloads the image's file, unless it is one that the user has put there.
    async fn fetch(
        &self,
        source: &Source,
        node: &NodeName,
        file: &VolumeId,
        wake: &Wake,
    ) -> Result<Fetch, Error> {
        match source {
            Source::Download(image) => self.fetch_image(node, file, image, wake).await,
            _ => Ok(Fetch::Done),
        }
    }

    /// The base to clone, or `None` if the disk is to be a copy.
    async fn base_for(
        &self,
        new_vm: &NewVm,
        image: &ImageId,
        node: &Node,
        storages: &Storages,
    ) -> Result<Option<Base>, Error> {
        let mode = new_vm.request.storages.clone_mode;
        let Some(storage) =
            node.storage(&storages.disk).filter(|storage| may_link(new_vm, mode, storage))
        else {
            return Ok(None);
        };
        match (self.reader.may_clone().await?, mode) {
            (false, CloneMode::Linked) => Err(SourceError::MayNotClone.into()),
            (may_clone, _) => Ok(may_clone.then(|| Base {
                installation: new_vm.installation.clone(),
                image: image.clone(),
                storage: storage.id.clone(),
                node: (!storage.shared).then(|| node.name.clone()),
            })),
        }
    }

    /// Proxmox imports a template's disk only on the template's node, and clones to another only on
    /// shared storage. From there the planner moves the disk, if it is wanted elsewhere.
    async fn origin_of_template(
        &self,
        selector: &TemplateSelector,
        copy: &SourceCopy,
        new_vm: &NewVm,
        node: &Node,
        storages: &Storages,
    ) -> Result<Origin, Error> {
        let mode = new_vm.request.storages.clone_mode;
        let vanished = || SourceError::NoTemplate(selector.clone());
        let vmid = copy.template.ok_or_else(vanished)?;
        let config = self.template_config(&copy.node, vmid).await?;
        let is_still_it = config.is_set("template") != selector.is_ordinary
            && selector.matches(vmid, config.get("name"), config.get("tags"));
        let disk: VolumeId = config
            .boot_disk()
            .and_then(|disk| disk.volume)
            .filter(|_| is_still_it)
            .ok_or_else(vanished)?;

        if let Some(drive) = config.drives().find(|it| !it.is_cdrom && it.volume.is_none()) {
            return Err(SourceError::HostDevice { vmid, key: drive.key }.into());
        }
        let format = format_of_copy(new_vm, Some(&disk), node, storages);
        let mut inherited = Inherited::of(&config);
        if selector.is_ordinary
            && config.get("tpmstate0").is_some()
            && self.reader.client.vm_power(&copy.node, vmid).await? != Power::Stopped
        {
            new_vm.spec.tpm.ok_or(SourceError::RunningTpm(vmid))?;
            inherited.disks.retain(|disk| disk.key != "tpmstate0");
        }
        let import = Origin::Import { volume: disk.clone(), format, inherited };
        if selector.is_ordinary {
            return Ok(import);
        }
        let stays = disk.storage == storages.disk;
        // A clone that is about to be moved may as well be linked, which spares a copy.
        let mode_of_clone = if stays { mode } else { CloneMode::Auto };
        let tpm_state = config.get("tpmstate0").unwrap_or_default();
        let is_copied_anyway = |volume: &VolumeId| {
            volume.owner().is_none()
                || volume.is_cloud_init()
                || tpm_state.starts_with(&volume.to_string())
        };
        let can_link = config.volumes().all(|volume| volume.is_base() || is_copied_anyway(&volume))
            && node
                .storage(&disk.storage)
                .is_some_and(|storage| may_link(new_vm, mode_of_clone, storage));
        let is_linked = stays && can_link && copy.clone_blocker.is_none();
        match (is_linked, copy.node == node.name) {
            (false, _) if mode == CloneMode::Linked => Err(SourceError::NotLinkable(vmid).into()),
            (false, true) => Ok(import),
            _ => {
                let format = format.filter(|_| stays && !can_link);
                Ok(Origin::Clone {
                    node: copy.node.clone(),
                    vmid,
                    full: !can_link,
                    format,
                    key: None,
                })
            }
        }
    }
}

/// A linked clone that is a file is always qcow2.
fn may_link(new_vm: &NewVm, mode: CloneMode, storage: &Storage) -> bool {
    mode.links_on(storage)
        && !(new_vm.spec.root_disk.format == Some("raw") && storage.kind == StorageKind::Files)
}

/// The format to ask for when `source`, or else a base, is copied to the root disk. Only a file has a choice.
fn format_of_copy(
    new_vm: &NewVm,
    source: Option<&VolumeId>,
    node: &Node,
    storages: &Storages,
) -> Option<&'static str> {
    let is_file = node.storage(&storages.disk).is_some_and(|it| it.kind == StorageKind::Files);
    source.map_or(new_vm.spec.root_disk.format, |it| new_vm.format_for(it)).filter(|_| is_file)
}
