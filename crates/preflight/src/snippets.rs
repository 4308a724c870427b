//! Checks the storage for snippets, and the SSH login that writes them.

use capve_api::conditions::Reason;
use capve_diagnosis::{ConditionDetail, snippet_reason_and_remedy};
use capve_proxmox::{Content, Error, StorageId, StorageKind};
use capve_scheduler::{Node, Purpose, Storage};
use capve_site::{Error as SiteError, Site};
use futures::future::join_all;

use crate::{Check, Topic, role};

/// A storage that is yet to be made is added to `nodes`, so that machines can be placed on them.
pub async fn check(site: &Site, id: &StorageId, nodes: &mut [Node]) -> Result<Vec<Check>, Error> {
    match site.client.storage_config(id).await {
        Ok(Some(_)) => Ok(logins(site, id, nodes).await),
        Ok(None) if site.reader.may_make_storages().await? => {
            nodes.iter_mut().for_each(|node| node.storages.push(yet_to_be_made(id)));
            Ok(vec![Check::ok(Topic::Snippets, format!("storage {id} will be made"))])
        }
        Ok(None) => {
            let detail = format!("making storage {id} takes Datastore.Allocate on /storage");
            let fix = role::paste_with(&format!("--snippet-storage {id}"));
            Ok(vec![Check::failed(Topic::Snippets, Reason::PermissionDenied, detail, fix)])
        }
        // The check of the storage names the privilege.
        Err(Error::Forbidden(_)) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

fn yet_to_be_made(id: &StorageId) -> Storage {
    Storage {
        id: id.clone(),
        active: true,
        shared: false,
        kind: StorageKind::Files,
        is_thick: false,
        content: [Content::Snippets].into(),
        free_bytes: None,
        promised_bytes: 0,
        privileges: Purpose::Snippets.privileges().iter().copied().collect(),
    }
}

/// The scheduler does not know of logins, so one that fails on any node is a failure.
async fn logins(site: &Site, id: &StorageId, nodes: &[Node]) -> Vec<Check> {
    let named = Some(id.clone());
    let usable = (nodes.iter()).filter(|node| {
        node.unavailable.is_none() && Purpose::Snippets.choose(&named, node).is_ok()
    });
    let trials = usable.map(async |node| match site.snippets.try_folder(&node.name, id).await {
        Ok(()) => Check::ok(Topic::Snippets, format!("the SSH login works on {}", node.name)),
        Err(error) => {
            let (reason, fix) = match &error {
                SiteError::Snippets { cause, .. } => snippet_reason_and_remedy(cause),
                other => (ConditionDetail::from(other).reason, "see the other checks"),
            };
            Check::failed(Topic::Snippets, reason, error, fix)
        }
    });
    join_all(trials).await
}
