//! Makes and removes the storage that a cluster's snippets go to.

use std::time::Duration;

use capve_proxmox::{Content, Error, StorageId};

use crate::reader::Reader;

pub async fn make_snippet_storage(
    reader: &Reader,
    id: &StorageId,
    path: &str,
) -> Result<(), Error> {
    reader.client.create_snippet_storage(id, path).await?;
    // So that the checks which follow do not miss it.
    let _ = reader.inventory(Duration::ZERO).await;
    Ok(())
}

/// What has become of a storage that was to be removed.
#[derive(Debug, PartialEq)]
pub enum Removal {
    Done,
    /// The storage stays, for this reason.
    Refused(String),
}

/// Removes the storage if every node shows it to have no snippets.
pub async fn remove_empty_storage(reader: &Reader, id: &StorageId) -> Result<Removal, Error> {
    for node in &reader.inventory(Duration::ZERO).await?.nodes {
        let name = &node.node;
        if !node.is_online() {
            return Ok(Removal::Refused(format!("{name} is offline, and may have files on it")));
        }
        match reader.client.volumes(name, id, Content::Snippets).await {
            Ok(files) if files.is_empty() => {}
            Ok(_) => return Ok(Removal::Refused(format!("it has files on {name}"))),
            Err(error @ Error::Failed { .. }) => {
                return Ok(Removal::Refused(format!("on {name}, {error}")));
            }
            Err(error) => return Err(error),
        }
    }
    reader.client.remove_storage(id).await.map(|()| Removal::Done)
}
