//! What an owner may not do with credentials that it does not hold itself.
//!
//! Whoever holds a token can do all that it allows. The user of an identity cannot, and can write
//! any claim on its own object. So for such an owner a claim proves nothing by itself.

use uuid::Uuid;

use crate::Usage;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restrictions {
    /// Why the spec may not be carried out. A VM that exists can still be deleted.
    pub refusal: Option<Refusal>,
    /// Why the VM's HA entries must stay as they are.
    pub ha_refusal: Option<Refusal>,
    /// Whether the owner may take a VM that was not made for it.
    pub may_adopt: bool,
    /// The limit on all VMs of the owner's namespace.
    pub quota: Option<Usage>,
    /// The UUID that follows from the UID of the owner's object, which no user can choose. The
    /// record of an abandoned VM has none.
    pub own_uuid: Option<Uuid>,
    /// Whether a claim in another namespace names the same seed.
    pub is_seed_anothers: bool,
}

/// Why an identity refuses a spec. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    NamespaceNotAllowed(String),
    #[error("{0}")]
    OutOfBounds(String),
}
