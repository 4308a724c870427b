//! What goes on inside a running VM: its addresses, and how its bootstrap is doing.

use std::{net::IpAddr, time::Duration};

use capve_api::{
    ProxmoxMachine,
    conditions::{ConditionType, Reason},
};
use capve_cloudinit::{Network, RESULT_FILE, failed_modules};
use capve_controller::Conditions;
use capve_diagnosis::ConditionDetail;
use capve_driver::{AddressWatch, FileLookup, FileState};
use capve_site::{Site, Wake};
use capve_vm::{Claim, Vm};
use tokio::time::Instant;

use crate::{
    addresses::{self, Found},
    related::RelatedObjects,
};

const WHERE_TO_LOOK: &str =
    "read /var/log/cloud-init-output.log in the guest, or its serial console";

/// The kubelet registers while kubeadm still runs, so its result is awaited for this long after that.
const AFTER_JOINING: Duration = Duration::from_secs(600);

/// The pause before another look at addresses whose claims are missing or wrong.
const RECHECK: Duration = Duration::from_secs(60);

/// What a reconcile learnt. Each detail is `None` if all is well.
pub struct GuestReport {
    pub addresses: Vec<IpAddr>,
    pub address_detail: Option<ConditionDetail>,
    pub bootstrap_detail: Option<ConditionDetail>,
    /// A failure of the bootstrap that came after the guest had joined. It is reported once.
    pub late_failure: Option<ConditionDetail>,
    /// When there may be more to learn.
    pub retry_after: Option<Duration>,
}

/// Keeps the schedules for asking one guest's agent.
pub struct GuestWatch {
    addresses: AddressWatch,
    result: FileLookup<Vec<String>>,
    bootstrap_timeout: Duration,
    joining: Joining,
}

#[derive(Clone, Copy)]
enum Joining {
    /// A guest that had joined before it was first looked at is not asked for its result.
    Unseen,
    Awaited,
    Seen(Instant),
}

impl GuestWatch {
    pub fn new(bootstrap_timeout: Duration, wake: &Wake) -> Self {
        Self {
            addresses: AddressWatch::new(wake.clone()),
            result: FileLookup::new(RESULT_FILE, failed_modules, bootstrap_timeout, wake.clone()),
            bootstrap_timeout,
            joining: Joining::Unseen,
        }
    }

    pub async fn look(
        &mut self,
        object: &ProxmoxMachine,
        network: Result<Network, ConditionDetail>,
        related: &RelatedObjects,
        site: &Site,
        claim: &Claim,
        vm: &Vm,
    ) -> GuestReport {
        let Found { addresses, detail: address_detail, is_agent_silent, retry_after } =
            match network {
                Ok(_) => {
                    addresses::look(&mut self.addresses, object, claim, related, site, vm).await
                }
                // The guest keeps what it has, whatever has become of the spec or the claims.
                Err(detail) => Found {
                    addresses: addresses::reported(object).collect(),
                    detail: Some(detail),
                    is_agent_silent: false,
                    retry_after: Some(RECHECK),
                },
            };

        let mut waits = Vec::from_iter(retry_after);
        let mut bootstrap_detail = None;
        let mut late_failure = None;
        if related.has_joined() {
            if self.awaits_late_result() && !is_agent_silent {
                waits.extend(self.result.refresh(site, vm).await);
                late_failure = failure(self.result.state());
            }
        } else {
            // Only a cloud-config seed is removable. An agent that gave no address is not asked twice.
            if claim.seed.as_ref().is_some_and(|seed| seed.removable) {
                self.joining = Joining::Awaited;
            }
            if matches!(self.joining, Joining::Awaited) && !is_agent_silent {
                waits.extend(self.result.refresh(site, vm).await);
            }
            let (detail, time_left) =
                judge_bootstrap(object, self.result.state(), self.bootstrap_timeout);
            bootstrap_detail = detail;
            waits.extend(time_left);
        }
        GuestReport {
            addresses,
            address_detail,
            bootstrap_detail,
            late_failure,
            retry_after: waits.into_iter().min(),
        }
    }

    fn awaits_late_result(&mut self) -> bool {
        if matches!(self.joining, Joining::Awaited) {
            self.joining = Joining::Seen(Instant::now());
        }
        matches!(self.joining, Joining::Seen(at) if at.elapsed() < AFTER_JOINING)
            && *self.result.state() == FileState::Pending
    }
}

fn failure(result: &FileState<Vec<String>>) -> Option<ConditionDetail> {
    let FileState::Read(failed) = result else { return None };
    let message = format!(
        "cloud-init failed in {}; {WHERE_TO_LOOK}, and delete the Machine to try again",
        failed.join(", ")
    );
    (!failed.is_empty()).then(|| ConditionDetail::new(Reason::BootstrapFailed, message))
}

/// Why a guest's bootstrap does not count as done, and when to look again.
fn judge_bootstrap(
    object: &ProxmoxMachine,
    result: &FileState<Vec<String>>,
    timeout: Duration,
) -> (Option<ConditionDetail>, Option<Duration>) {
    let earlier = object
        .status
        .as_ref()
        .and_then(|status| Conditions::find(&status.conditions, ConditionType::Bootstrapped));
    // A reboot gives cloud-init a clean result, and does not run the bootstrap again.
    if let Some(failed) =
        earlier.filter(|earlier| earlier.reason == Reason::BootstrapFailed.to_string())
    {
        return (Some(ConditionDetail::new(Reason::BootstrapFailed, &failed.message)), None);
    }
    if let Some(failure) = failure(result) {
        return (Some(failure), None);
    }
    let progress = match result {
        FileState::Read(_) => "cloud-init has finished, but no Node has the machine's provider ID",
        FileState::Pending | FileState::Denied => "the guest has not become a Node",
    };
    let waited =
        earlier.map(|earlier| Conditions::now().0.duration_since(earlier.last_transition_time.0));
    let waited = waited.and_then(|waited| Duration::try_from(waited).ok()).unwrap_or_default();
    let expects_node = object.spec.expect_node != Some(false);
    if !expects_node && (matches!(result, FileState::Read(_)) || waited >= timeout) {
        // The next reconcile removes its seed.
        return (None, Some(Duration::from_secs(1)));
    }
    if waited < timeout {
        let progress =
            if expects_node { progress } else { "cloud-init is not known to have finished" };
        return (
            Some(ConditionDetail::new(Reason::WaitingForNode, progress)),
            Some(timeout - waited),
        );
    }
    let hint = if *result == FileState::Denied {
        "; with VM.GuestAgent.FileRead, a failure would show here"
    } else {
        ""
    };
    let message = format!("{progress}, and it is overdue; {WHERE_TO_LOOK}{hint}");
    (Some(ConditionDetail::new(Reason::BootstrapOverdue, message)), None)
}
