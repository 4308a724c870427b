//! Why a spec cannot be used.

use std::fmt::Display;

/// A fault in a spec, or in what it names. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    #[error("{0} cannot be merged with bootstrap data that is not cloud-config; remove it")]
    NeedsCloudConfig(&'static str),
    #[error("there is no ProxmoxInstanceType {0} in the machine's namespace; create it")]
    InstanceTypeMissing(String),
    #[error("the ProxmoxCluster has no failure domain {0}; add it, or name another in the Machine")]
    FailureDomainUnknown(String),
    #[error("{0}")]
    OutOfBounds(String),
}

impl SpecError {
    /// The error for a field or annotation that cannot be used.
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::Invalid { field: field.to_owned(), problem: problem.to_string() }
    }
}
