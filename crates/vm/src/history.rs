//! What is known of a VM from our own earlier requests, which no read of Proxmox can tell.

use crate::{Origin, QuotaExcess, SeedFile, Usage};

#[derive(Clone, Debug, PartialEq)]
pub struct History {
    /// Whether the claim was made by this process, and so is not from a backup.
    pub is_own_claim: bool,
    /// Whether this process knows that the claim has no VM: it never got one made, or saw it destroyed.
    pub has_no_vm: bool,
    pub seed: SeedState,
    /// The files of the seed that were seen to be deleted, or whose node or storage has been removed.
    pub seed_files_gone: Vec<SeedFile>,
    /// How the VM can be made, once its source is ready.
    pub origin: Option<Origin>,
    /// Whether the VM has run for long enough that its guest has read its seed.
    pub has_booted: bool,
    /// Whether a clone was seen to get its own config.
    pub is_clone_configured: bool,
    /// Whether the changes that are pending have outlasted a restart, so that another would not help.
    pub has_restarted: bool,
    /// Whether the last thing to fail, since it was settled, was a change to its config or disks.
    pub has_failed_to_correct: bool,
    /// Whether a create, or a change to the seed, went unanswered and could still take effect.
    pub has_unconfirmed_write: bool,
    /// Whether that request may not even have arrived yet.
    pub has_write_in_flight: bool,
    /// Whether the migration that is ordered has been asked for, whatever came of that.
    pub has_asked_to_migrate: bool,
    /// The size that the VM may have without another look at its quota.
    pub granted_quota: Usage,
    /// Why more has just been refused.
    pub quota_excess: Option<QuotaExcess>,
}

/// What is known of the seed. For an ISO a listing would not do: it shows files that are half written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeedState {
    /// The seed was never uploaded, or its deletion was seen to succeed.
    Absent,
    /// The seed's upload was seen to succeed; snippets that are in use are listed where the VM is.
    Stored,
    Unknown,
}
