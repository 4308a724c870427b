//! Uploads a seed, and deletes its files.

use capve_cloudinit::Documents;
use capve_proxmox::{Content, NodeName, Upid, VolumeId};
use capve_site::{Error, Operation, Site, SnippetError, intervals::POLL_INTERVAL};
use capve_vm::{Claim, Desired, SeedFile, SeedForm, SeedRecord, SeedState, Stage, Vm};

use super::{Driver, OwnerError, VmOwner};

/// What the seed is to say.
pub async fn render(
    vm_owner: &mut dyn VmOwner,
    want: &Desired,
    claim: &Claim,
    vm: Option<&Vm>,
) -> Result<Documents, OwnerError> {
    let mut documents = vm_owner.seed(claim, &want.macs(vm)).await?;
    // The guest has had its first boot, and the disk stays for life and goes into backups.
    if claim.seed_form() == Some(SeedForm::Disk) && claim.stage == Stage::Started {
        documents.user_data.clear();
    }
    Ok(documents)
}

impl Driver {
    /// Returns the task that is to be waited for, if there is one.
    pub(super) async fn upload_seed(
        &mut self,
        site: &Site,
        claim: &Claim,
        node: &NodeName,
        documents: Documents,
    ) -> Result<Option<Upid>, Error> {
        let volumes = claim.seed_volumes();
        let Some(first) = volumes.first() else { return Ok(None) };
        let Some(draft) = claim.seed_draft() else {
            return self.upload_image(site, node, first, documents).await.map(Some);
        };
        // The listing that called for this may have failed, and the spec may have been edited since.
        let failed = |cause| Error::Request { operation: Operation::UploadSeed, cause };
        if claim.stage == Stage::Started
            && site.snippets.are_listed(node, &volumes).await.map_err(failed)?
        {
            return Ok(None);
        }
        let folder = site.snippets.open_folder(node, &first.storage).await?;
        self.requests.seed = None;
        self.requests.seed_files_gone = Vec::new();
        folder.write(&draft, &volumes, &documents).await.map(|()| None).inspect_err(|error| {
            if let Error::Snippets { cause: SnippetError::Ssh { cause, .. }, .. } = error
                && cause.may_have_landed()
            {
                self.requests.unconfirmed.unanswered(Operation::UploadSeed);
            }
        })
    }

    async fn upload_image(
        &mut self,
        site: &Site,
        node: &NodeName,
        volume: &VolumeId,
        documents: Documents,
    ) -> Result<Upid, Error> {
        let iso = documents
            .iso()
            .map_err(|error| Error::Invalid(format!("{error}; check the bootstrap data")))?;
        let route = site.uploads.route(node, &volume.storage).await?;
        let before = self.requests.seed.take().filter(|before| *before == SeedState::Absent);
        self.requests.seed_files_gone.clear();
        let sent = site.uploads.send(&route, volume, &iso).await;
        if sent.as_ref().is_err_and(|cause| !cause.may_have_landed()) {
            self.requests.seed = before;
        }
        self.answered(Operation::UploadSeed, sent)
    }

    pub(super) async fn delete_seed_file(
        &mut self,
        site: &Site,
        claim: &Claim,
        file: &SeedFile,
    ) -> Result<Upid, Error> {
        let node = node_with(site, file).await?;
        self.requests.seed = None;
        self.requests.file_being_deleted =
            Some((file.clone(), claim.seed_files().last() == Some(file)));
        self.answered(Operation::DeleteSeed, site.client.delete_volume(&node, &file.volume).await)
    }
}

/// `claim`, which is of a VM that was found, with all that there is of its seed.
pub async fn with_seed_files(site: &Site, claim: Claim, removable: bool) -> Result<Claim, Error> {
    if claim.seed.is_some() {
        return with_seed_copies(site, claim).await;
    }
    if claim.adopted {
        return Ok(claim);
    }
    // Its last owner may have detached a file, and not have deleted it yet.
    let inventory = site.reader.inventory(POLL_INTERVAL).await?;
    for entry in inventory.storages.iter().filter(|entry| entry.node == claim.node) {
        let forms = [(Content::Iso, SeedForm::Iso), (Content::Import, SeedForm::Disk)];
        for (content, form) in forms.into_iter().filter(|(it, _)| entry.content().contains(it)) {
            let list = site.client.volumes(&claim.node, &entry.storage, content);
            let files =
                site.reader.unresponsive_nodes.ask(&claim.node, list).await.unwrap_or_default();
            if files.iter().any(|file| Claim::uuid_of_seed(file) == Some(claim.uuid)) {
                let seed = Some(SeedRecord::new(entry.storage.clone(), form, removable));
                return Ok(Claim { seed, ..claim });
            }
        }
    }
    Ok(claim)
}

/// `claim`, with the nodes where its VM has left snippets behind.
/// Only ours are named so that they can be no other VM's.
async fn with_seed_copies(site: &Site, mut claim: Claim) -> Result<Claim, Error> {
    let Some(SeedRecord { form: SeedForm::Snippets, storage, copies, .. }) = &mut claim.seed else {
        return Ok(claim);
    };
    let inventory = site.reader.inventory(POLL_INTERVAL).await?;
    let others = inventory.storages.iter().filter(|entry| {
        entry.storage == *storage
            && !entry.shared
            && entry.node != claim.node
            && inventory.is_online(&entry.node)
    });
    for node in others.map(|entry| &entry.node) {
        // A failed listing neither keeps the VM from its owner, nor shows that there are none.
        let files = site
            .reader
            .unresponsive_nodes
            .ask(node, site.client.volumes(node, storage, Content::Snippets))
            .await;
        let may_have_any = files.map_or(true, |files| {
            files.iter().any(|file| Claim::uuid_of_seed(file) == Some(claim.uuid))
        });
        if may_have_any {
            copies.push(node.clone());
        }
    }
    Ok(claim)
}

/// A node that can reach `file`.
async fn node_with(site: &Site, file: &SeedFile) -> Result<NodeName, Error> {
    let inventory = site.reader.inventory(POLL_INTERVAL).await?;
    let mut elsewhere = inventory.storages.iter().filter(|entry| {
        entry.storage == file.volume.storage
            && entry.shared
            && entry.is_active()
            && inventory.is_online(&entry.node)
    });
    let stand_in = elsewhere.next().filter(|_| !inventory.is_online(&file.node));
    Ok(stand_in.map_or(&file.node, |entry| &entry.node).clone())
}
