//! Makes and removes the storage that a cluster's snippets go to.

use std::time::Duration;

use capve_proxmox::{Content, Error, Fingerprint, StorageConfig, StorageId};

use crate::Site;

impl Site {
    /// The Proxmox cluster that answers just now.
    pub async fn identity(&self) -> Result<Fingerprint, Error> {
        Ok(self.status(Duration::ZERO).await?.site)
    }

    /// The config of the storage `id`, or `None` if there is no such storage.
    pub async fn storage_config(&self, id: &StorageId) -> Result<Option<StorageConfig>, Error> {
        self.client.storage_config(id).await
    }

    pub async fn may_make_storages(&self) -> Result<bool, Error> {
        Ok(self.permissions().await?.allows("/storage", "Datastore.Allocate"))
    }

    pub async fn make_snippet_storage(&self, id: &StorageId, path: &str) -> Result<(), Error> {
        self.client.create_snippet_storage(id, path).await?;
        // So that the checks which follow do not miss it.
        let _ = self.inventory(Duration::ZERO).await;
        Ok(())
    }

    /// Removes the storage if every node shows it to have no snippets. Otherwise it says why not.
    pub async fn remove_empty_storage(&self, id: &StorageId) -> Result<Result<(), String>, Error> {
        for node in &self.inventory(Duration::ZERO).await?.nodes {
            let name = &node.node;
            if !node.is_online() {
                return Ok(Err(format!("{name} is offline, and may have files on it")));
            }
            match self.client.volumes(name, id, Content::Snippets).await {
                Ok(files) if files.is_empty() => {}
                Ok(_) => return Ok(Err(format!("it has files on {name}"))),
                Err(error @ Error::Failed { .. }) => return Ok(Err(format!("on {name}, {error}"))),
                Err(error) => return Err(error),
            }
        }
        self.client.remove_storage(id).await.map(Ok)
    }
}
