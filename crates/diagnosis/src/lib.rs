//! Turns every error into a condition reason and a message with the remedy.
//!
//! This crate is internal to CAPVE and offers no stable interface.

use std::fmt::Display;

use capve_api::conditions::Reason;
use capve_proxmox::{Error as ProxmoxError, TaskFailure};
use capve_scheduler::{NoFit, Rejection, Violation};
use capve_sftp::Error as SftpError;
use capve_site::{Error as SiteError, Operation, SnippetError, SourceError};
use capve_spec::SpecError;
use capve_vm::{BlockReason, HaLimitation, Refusal};

/// Keeps a reason for each of a hundred nodes from making a condition unreadable.
const MESSAGE_LIMIT: usize = 4096;

/// Why an object is not where it should be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionDetail {
    pub reason: Reason,
    pub message: String,
}

impl ConditionDetail {
    pub fn new(reason: Reason, message: impl Display) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
        Self { reason, message }
    }

    /// A field or annotation that cannot be used.
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::new(Reason::InvalidSpec, format_args!("{field}: {problem}"))
    }

    /// Whether someone should look, as opposed to work that is simply under way.
    pub fn is_fault(&self) -> bool {
        !matches!(
            self.reason,
            Reason::WaitingForOwner
                | Reason::WaitingForClusterInfrastructure
                | Reason::WaitingForBootstrapData
                | Reason::WaitingForAddress
                | Reason::WaitingForGuestAgent
                | Reason::WaitingForNode
                | Reason::WaitingForProxmox
                | Reason::WaitingForWorkloadCluster
                | Reason::WaitingForCloudController
                | Reason::WaitingForShutdown
                | Reason::PendingRestart
                | Reason::NotChecked
                | Reason::DownloadingImage
                | Reason::BuildingTemplate
                | Reason::PreparingImage
                | Reason::Provisioning
                | Reason::Updating
                | Reason::Migrating
                | Reason::GuestsRunning
                | Reason::NodeOffline
                | Reason::DryRun
                | Reason::NotKeptApart
                | Reason::Deleting
        )
    }

    fn with_remedy(error: impl Display, (reason, remedy): (Reason, impl Display)) -> Self {
        Self::new(reason, format_args!("{error}; {remedy}"))
    }
}

fn reason_and_remedy(error: &ProxmoxError) -> (Reason, String) {
    let (reason, remedy) = match error {
        ProxmoxError::Busy => (Reason::WaitingForProxmox, "it is tried again"),
        ProxmoxError::NoClusterCa(_) => {
            (Reason::ProxmoxError, "run `pvecm updatecerts` on that node")
        }
        ProxmoxError::Untrusted(refusal) if refusal.is_public => (
            Reason::CertificateNotTrusted,
            "a public CA has signed it, so leave ca.crt and the fingerprints out, and use the name that it is for",
        ),
        ProxmoxError::Unreachable(_) | ProxmoxError::Unanswered(_) => {
            (Reason::ProxmoxUnreachable, "check serverRef.endpoint, and the network to it")
        }
        ProxmoxError::NodeUnreachable(_) => {
            (Reason::ProxmoxUnreachable, "work goes on when the node is back")
        }
        ProxmoxError::Untrusted(_) => (
            Reason::CertificateNotTrusted,
            "put the CA that has signed it in the Secret as ca.crt (for Proxmox's own certificate, /etc/pve/pve-root-ca.pem), or list the fingerprint in serverRef.tls until the certificate is renewed",
        ),
        ProxmoxError::Unauthorized(_) => {
            (Reason::AuthenticationFailed, "check the token or password in the Secret")
        }
        ProxmoxError::Forbidden(denial) if denial.is_for_missing_pool() => {
            (Reason::PoolUnavailable, "create it, or name another in the field pool")
        }
        ProxmoxError::Forbidden(denial) => match denial.privilege() {
            Some(lacked) => {
                let grant = lacked.how_to_grant(&denial.caller);
                return (Reason::PermissionDenied, format!("to grant {lacked}, {grant}"));
            }
            None => (Reason::PermissionDenied, "grant the privileges that `capve role` prints"),
        },
        ProxmoxError::Failed { .. } if error.is_failed_relay() => (
            Reason::StorageUnavailable,
            "check that storage; if it works, let the manager reach that node's own API, or mend root's SSH between the nodes",
        ),
        ProxmoxError::InvalidParameters(_) => {
            (Reason::InvalidSpec, "correct the field that sets it")
        }
        ProxmoxError::Failed { .. } => (Reason::ProxmoxError, "it is tried again"),
        ProxmoxError::BadReply(_) => {
            (Reason::ProxmoxError, "check that serverRef.endpoint leads to Proxmox VE")
        }
    };
    (reason, remedy.to_owned())
}

fn ha_reason_and_remedy(error: &ProxmoxError) -> (Reason, String) {
    let remedy = match error {
        ProxmoxError::Forbidden(_) => {
            "add `--ha` to your `capve role` command, and paste what it prints"
        }
        ProxmoxError::Failed { .. } => {
            "it is tried again; look for a rule that is in conflict with it"
        }
        other => return reason_and_remedy(other),
    };
    (Reason::HighAvailabilityFailed, remedy.to_owned())
}

fn task_reason_and_remedy(operation: Operation, cause: &TaskFailure) -> (Reason, &'static str) {
    match operation {
        Operation::Download if cause.is_checksum_mismatch() => {
            (Reason::ImageChecksumMismatch, "correct image.checksum or image.url")
        }
        Operation::Download if cause.is_wrong_format() => {
            (Reason::ImageDownloadFailed, "if the file is a disk image, set image.format")
        }
        Operation::Download => {
            (Reason::ImageDownloadFailed, "check image.url, and that the node can reach it")
        }
        Operation::Migrate => (Reason::MigrationFailed, "the task's log in Proxmox has more"),
        Operation::Start => (
            Reason::ProxmoxError,
            "it is tried again; if that blames the spec, correct that, and replace a Machine",
        ),
        _ => (Reason::ProxmoxError, "it is tried again; the task's log in Proxmox has more"),
    }
}

/// The reason, and the remedy.
pub fn snippet_reason_and_remedy(error: &SnippetError) -> (Reason, &'static str) {
    let unwritable = |remedy| (Reason::SnippetsNotWritable, remedy);
    match error {
        SnippetError::NoLogin => (
            Reason::InvalidCredentials,
            "add PROXMOX_SSH_USER, and PROXMOX_SSH_PRIVATE_KEY or PROXMOX_SSH_PASSWORD, to the Secret",
        ),
        SnippetError::NoFolder(_) => {
            (Reason::StorageUnavailable, "enable that content type, or name another storage")
        }
        SnippetError::Unseen(_) => unwritable(
            "check that this is that node, in serverRef.ssh.hosts, and that the account is in no chroot",
        ),
        SnippetError::Ssh { cause, .. } => match cause {
            SftpError::Untrusted(_) => (
                Reason::HostKeyNotTrusted,
                "if `ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub` prints the same on the node, add it to serverRef.ssh.fingerprints",
            ),
            SftpError::UnusableKey => {
                (Reason::InvalidCredentials, "replace PROXMOX_SSH_PRIVATE_KEY in the Secret")
            }
            SftpError::LoginRefused(_) => {
                unwritable("check the SSH user, and the key or password, in the Secret")
            }
            SftpError::Denied { .. } => {
                unwritable("check that the folder exists, has room, and belongs to the SSH user")
            }
            SftpError::Unreachable(_) | SftpError::Broken(_) => {
                unwritable("check serverRef.ssh, and the network to the node")
            }
        },
    }
}

impl From<&ProxmoxError> for ConditionDetail {
    fn from(error: &ProxmoxError) -> Self {
        Self::with_remedy(error, reason_and_remedy(error))
    }
}

impl From<ProxmoxError> for ConditionDetail {
    fn from(error: ProxmoxError) -> Self {
        Self::from(&error)
    }
}

impl From<SiteError> for ConditionDetail {
    fn from(error: SiteError) -> Self {
        Self::from(&error)
    }
}

impl From<&SiteError> for ConditionDetail {
    fn from(error: &SiteError) -> Self {
        match error {
            SiteError::Read(cause) => cause.into(),
            // Proxmox does not say which privilege a refused download lacks.
            SiteError::Request {
                operation: Operation::Download,
                cause: ProxmoxError::Forbidden(denial),
            } if denial.privilege().is_none() => Self::with_remedy(
                error,
                (Reason::PermissionDenied, "grant Sys.AccessNetwork on /nodes"),
            ),
            // Nor does it for a create, where a right on the VMID or on the pool would do.
            SiteError::Request {
                operation: Operation::Create | Operation::BuildBase,
                cause: ProxmoxError::Forbidden(denial),
            } if denial.privilege().is_none() && !denial.is_for_missing_pool() => {
                Self::with_remedy(
                    error,
                    (
                        Reason::PermissionDenied,
                        "grant VM.Allocate and VM.Clone as `capve role` does, or if the token is for a pool, name that in the field pool",
                    ),
                )
            }
            SiteError::Request { operation: Operation::ChangeHa, cause } => {
                Self::with_remedy(error, ha_reason_and_remedy(cause))
            }
            SiteError::Request { cause, .. } => Self::with_remedy(error, reason_and_remedy(cause)),
            SiteError::Task { operation, cause, .. } => {
                Self::with_remedy(error, task_reason_and_remedy(*operation, cause))
            }
            SiteError::Snippets { cause, .. } => {
                Self::with_remedy(error, snippet_reason_and_remedy(cause))
            }
            SiteError::NoEffect(_) => {
                Self::with_remedy(error, (Reason::WaitingForProxmox, "it is tried again"))
            }
            SiteError::Overdue(_) => Self::with_remedy(
                error,
                (
                    Reason::TaskOverdue,
                    "it is waited for; if it hangs, check its storage, or stop it in Proxmox",
                ),
            ),
            SiteError::NoFit(no_fit) => no_fit.into(),
            SiteError::Source(SourceError::MayNotClone | SourceError::MayNotMigrate) => {
                Self::new(Reason::PermissionDenied, error)
            }
            SiteError::Source(_) => Self::new(Reason::ImageUnavailable, error),
            SiteError::NoQuorum => Self::new(Reason::NoQuorum, error),
            SiteError::VolumeInUse { .. } | SiteError::VolumeUnproven { .. } => {
                Self::new(Reason::OutOfSync, error)
            }
            SiteError::Invalid(_) => Self::new(Reason::InvalidSpec, error),
            SiteError::Owner(_) => Self::new(Reason::KubernetesError, error),
        }
    }
}

impl From<&NoFit> for ConditionDetail {
    /// Names the storage, bridge, device or image if that is all that is wrong with the nodes that are in question.
    fn from(no_fit: &NoFit) -> Self {
        let rejections = if let NoFit::Node(rejections) = no_fit { &rejections[..] } else { &[] };
        let mut reasons = rejections.iter().filter_map(|(_, rejection)| match rejection {
            _ if rejection.is_exclusion() => None,
            Rejection::CapacityHidden => Some(Reason::PermissionDenied),
            Rejection::NoBridge(_) => Some(Reason::BridgeUnavailable),
            Rejection::NoDevice(_) | Rejection::DevicesTaken(_) => Some(Reason::DeviceUnavailable),
            Rejection::NoSource | Rejection::NotClonable(_) => Some(Reason::ImageUnavailable),
            _ if rejection.is_about_storage() => Some(Reason::StorageUnavailable),
            _ => Some(Reason::Unschedulable),
        });
        let shared = reasons.next().filter(|first| reasons.all(|reason| reason == *first));
        Self::new(shared.unwrap_or(Reason::Unschedulable), no_fit)
    }
}

impl From<&BlockReason> for ConditionDetail {
    fn from(block_reason: &BlockReason) -> Self {
        let reason = match block_reason {
            BlockReason::Locked { .. }
            | BlockReason::Unfinished { .. }
            | BlockReason::Hibernated(_) => Reason::VMLocked,
            BlockReason::Ambiguous(_) => Reason::VMAmbiguous,
            BlockReason::AddressHeld(_) => Reason::AddressHeld,
            BlockReason::UnconfirmedWrite | BlockReason::HaStarting(_) => Reason::WaitingForProxmox,
            BlockReason::Missing | BlockReason::ClaimUnproven => Reason::VMMissing,
            BlockReason::OwnedByAnother { .. }
            | BlockReason::Namesake { .. }
            | BlockReason::Disowned { .. } => Reason::VMOwnedByAnother,
            BlockReason::MayExist { .. } => Reason::ProxmoxUnreachable,
            BlockReason::Hidden(_) | BlockReason::MayBeHidden(_) => Reason::VMHidden,
            BlockReason::WrongSite(_) => Reason::WrongSite,
            BlockReason::NoQuorum => Reason::NoQuorum,
            BlockReason::NeedsRoot(_) => Reason::RootRequired,
            BlockReason::Protected(_) | BlockReason::Template(_) | BlockReason::Disks { .. } => {
                Reason::DeletionBlocked
            }
            BlockReason::SnippetMissing(_) => Reason::SnippetMissing,
            BlockReason::HaUnread(_) | BlockReason::HaRuleMissing { .. } => {
                Reason::HighAvailabilityFailed
            }
            BlockReason::NotAdoptable(_) => Reason::AdoptionRefused,
            BlockReason::StillOn(_) => Reason::WaitingForShutdown,
            BlockReason::Malformed(_) => Reason::InvalidSpec,
            BlockReason::Refused(Refusal::NamespaceNotAllowed(_)) => Reason::NamespaceNotAllowed,
            BlockReason::Refused(Refusal::OutOfBounds(_)) | BlockReason::AdoptionNotAllowed(_) => {
                Reason::OutOfBounds
            }
            BlockReason::OverQuota(_) => Reason::QuotaExceeded,
        };
        Self::new(reason, block_reason)
    }
}

impl From<&HaLimitation> for ConditionDetail {
    fn from(limitation: &HaLimitation) -> Self {
        let reason = match limitation {
            HaLimitation::LocalSeed => Reason::WaitingForNode,
            HaLimitation::NotSpread(_) => Reason::NotKeptApart,
            _ => Reason::FailoverLimited,
        };
        Self::new(reason, limitation)
    }
}

impl From<&Violation> for ConditionDetail {
    fn from(violation: &Violation) -> Self {
        let reason = match violation {
            Violation::SharesNode { .. } => Reason::ControlPlaneStacked,
            Violation::NotApart { .. } | Violation::NotTogether { .. } => Reason::RuleBroken,
        };
        Self::with_remedy(violation, (reason, "run `capve rebalance` once a node has room"))
    }
}

impl From<SpecError> for ConditionDetail {
    fn from(error: SpecError) -> Self {
        let reason = match error {
            SpecError::Invalid { .. } | SpecError::NeedsCloudConfig(_) => Reason::InvalidSpec,
            SpecError::InstanceTypeMissing(_) => Reason::InstanceTypeMissing,
            SpecError::FailureDomainUnknown(_) => Reason::FailureDomainUnknown,
            SpecError::OutOfBounds(_) => Reason::OutOfBounds,
        };
        Self::new(reason, error)
    }
}

impl From<kube::Error> for ConditionDetail {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::new(Reason::KubernetesError, status.message),
            other => Self::new(Reason::KubernetesError, other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failed_call_to_kubernetes_is_blamed_on_kubernetes() {
        let reason = |error| ConditionDetail::from(error).reason;
        assert_eq!(reason(SiteError::Invalid("no root disk".into())), Reason::InvalidSpec);
        assert_eq!(reason(SiteError::Owner("forbidden".into())), Reason::KubernetesError);
    }
}
