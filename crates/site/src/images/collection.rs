//! Removes the base templates and files of images that are no longer used.

use std::{collections::BTreeSet, time::Duration};

use capve_proxmox::{Content, Error, GuestEntry, NodeEntry, NodeName};
use capve_vm::{Base, ImageId, may_collect_base};

use super::Images;
use crate::{intervals::SETTINGS_TTL, reader::Inventory};

fn bases<'a>(
    inventory: &'a Inventory,
    installation: &'a str,
) -> impl Iterator<Item = (&'a GuestEntry, ImageId)> {
    inventory.vms_named(Some(Base::NAME_PREFIX)).filter_map(move |vm| {
        let (owner, image) = Base::named(vm.name.as_ref()?)?;
        (owner == installation).then_some((vm, image))
    })
}

impl Images {
    /// The images that `installation` seems to have bases of.
    pub async fn images_with_bases(&self, installation: &str) -> Result<BTreeSet<ImageId>, Error> {
        let inventory = self.reader.inventory(SETTINGS_TTL).await?;
        Ok(bases(&inventory, installation).map(|(_, image)| image).collect())
    }

    /// The nodes that seem to have a base of `image`, of any installation.
    pub async fn nodes_with_base(&self, image: &ImageId) -> Result<BTreeSet<NodeName>, Error> {
        let inventory = self.reader.inventory(SETTINGS_TTL).await?;
        let is_of_image = |vm: &&GuestEntry| {
            vm.name.as_deref().and_then(Base::named).is_some_and(|(_, of)| of == *image)
        };
        let listed = inventory.vms_named(Some(Base::NAME_PREFIX)).filter(is_of_image);
        Ok(listed.map(|vm| vm.node.clone()).collect())
    }

    /// The nodes that have a base of `image`, or that this process has had it downloaded to.
    pub(crate) async fn nodes_with(
        &self,
        image: &ImageId,
        installation: &str,
    ) -> Result<BTreeSet<NodeName>, Error> {
        let inventory = self.reader.inventory(SETTINGS_TTL).await?;
        let with_base = bases(&inventory, installation).filter(|(_, of)| of == image);
        Ok(with_base
            .map(|(vm, _)| vm.node.clone())
            .chain(self.downloads.nodes_with(image))
            .collect())
    }

    /// Starts to remove what there is of the `unused` images. Returns those of which nothing was left.
    pub async fn collect(
        &self,
        installation: &str,
        mut unused: BTreeSet<ImageId>,
    ) -> Result<BTreeSet<ImageId>, Error> {
        let inventory = self.reader.inventory(Duration::ZERO).await?;
        let mut found = BTreeSet::new();
        let due = bases(&inventory, installation).filter(|(_, image)| unused.contains(image));
        for (vm, image) in due.filter(|(vm, _)| inventory.is_online(&vm.node)) {
            if let Err(error) = self.collect_base(vm, installation, &image).await {
                tracing::warn!(%error, vmid = %vm.vmid, "cannot remove an unused base template");
            }
            found.insert(image);
        }
        let held = self.reader.permissions().await?;
        let mut has_seen_all = inventory.nodes.iter().all(NodeEntry::is_online);
        let stores = inventory.file_storages().into_iter().filter(|(entry, content)| {
            *content == Content::Import
                && held.allows(&format!("/storage/{}", entry.storage), "Datastore.Allocate")
        });
        for (entry, content) in stores {
            let files = self
                .reader
                .unresponsive_nodes
                .ask(&entry.node, self.reader.client.volumes(&entry.node, &entry.storage, content))
                .await;
            has_seen_all &= files.is_ok();
            for file in files.iter().flatten() {
                if let Some(image) =
                    ImageId::of_download(file).filter(|image| unused.contains(image))
                {
                    self.reader.client.delete_volume(&entry.node, file).await?;
                    tracing::info!(node = %entry.node, "removing the unused image {file}");
                    found.insert(image);
                }
            }
        }
        unused.retain(|image| has_seen_all && !found.contains(image));
        Ok(unused)
    }

    /// Proxmox, too, refuses to destroy a base that a clone needs, and locks it while one is made.
    async fn collect_base(
        &self,
        listed: &GuestEntry,
        installation: &str,
        image: &ImageId,
    ) -> Result<(), Error> {
        let node = &listed.node;
        let vmid = listed.vmid;
        let before = self.reader.read_vm(node, vmid).await?;
        let Some(disk) = Base::collectable(&before, installation, image) else { return Ok(()) };
        let disks = self.reader.client.volumes(node, &disk.storage, Content::Images).await?;
        if may_collect_base(&before, installation, image, &disks)
            && self.reader.read_vm(node, vmid).await? == before
        {
            self.reader.client.destroy_vm(node, vmid).await?;
            tracing::info!(%node, %vmid, "removing an unused base template");
        }
        Ok(())
    }
}
