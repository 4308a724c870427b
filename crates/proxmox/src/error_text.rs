//! Recognizes the failures that Proxmox tells apart only by their text. No other crate matches it.

use crate::{Denial, Error};

impl Error {
    /// Whether an upload has failed on its way from one node to another, by SSH.
    pub fn is_failed_relay(&self) -> bool {
        matches!(self, Self::Failed { message, .. } if message.contains("can't activate storage"))
    }

    /// Whether someone else changed an HA table between our read and our write.
    pub fn is_lost_race(&self) -> bool {
        let Self::Failed { message, .. } = self else { return false };
        message.contains("detected modified configuration") || message.contains("already defined")
    }

    /// The tag that the call was refused for, if the datacenter keeps that for its administrators.
    pub fn refused_tag(&self) -> Option<String> {
        refused_tag_in(&self.to_string())
    }
}

impl Denial {
    /// Whether the call named a resource pool that does not exist.
    pub fn is_for_missing_pool(&self) -> bool {
        self.message.contains("pool '")
    }
}

/// What Proxmox says of a task that has failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TaskFailure(pub(crate) String);

impl TaskFailure {
    /// Whether the task gave up waiting for a storage's lock.
    pub fn is_lock_timeout(&self) -> bool {
        let signs = [("pve-storage-", "got timeout"), ("'storage-", "got lock request timeout")];
        signs.iter().any(|(lock, ending)| self.0.contains(lock) && self.0.contains(ending))
    }

    /// Whether a download did not have the checksum that was asked for.
    pub fn is_checksum_mismatch(&self) -> bool {
        self.0.contains("checksum mismatch")
    }

    /// Whether a download is no disk image of the format that its name gives.
    pub fn is_wrong_format(&self) -> bool {
        self.0.contains("failed to verify file")
    }

    /// Whether the image or its server is at fault, so that no other node would do better.
    pub fn is_about_image(&self) -> bool {
        let is_refused = self.0.contains("ERROR 4") || self.0.contains("ERROR 5");
        is_refused || self.is_checksum_mismatch() || self.is_wrong_format()
    }

    /// Whether the node can run no VM at all.
    pub fn is_about_node(&self) -> bool {
        let signs = ["KVM virtualisation configured, but not available", "Read-only file system"];
        signs.iter().any(|sign| self.0.contains(sign))
    }

    /// Whether the node lacks something that only this VM asks for.
    pub fn is_about_vm_on_node(&self) -> bool {
        let signs = ["Host doesn't support requested features", "hugepage"];
        signs.iter().any(|sign| self.0.contains(sign))
    }

    /// The tag that the task was refused for, if the datacenter keeps that for its administrators.
    pub fn refused_tag(&self) -> Option<String> {
        refused_tag_in(&self.0)
    }
}

fn refused_tag_in(text: &str) -> Option<String> {
    let (_, rest) = text.split_once("for modifying tag '")?;
    let (tag, _) = rest.split_once('\'')?;
    Some(tag.to_owned())
}
