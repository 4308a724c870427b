//! Disposes of abandoned VMs, with the same driver and the same checks as any other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_api::{ProxmoxMachine, ProxmoxVM, conditions::Reason, site::SiteSpec};
use capve_cloudinit::Documents;
use capve_diagnosis::ConditionDetail;
use capve_driver::{Driver, OwnerError, Progress, VmOwner};
use capve_proxmox::Mac;
use capve_runtime::KindScope;
use capve_site::{Site, Wake};
use capve_vm::{Claim, Goal};
use futures::future::join_all;
use kube::{Client, Resource};
use tokio::sync::Mutex;

use crate::{
    Context,
    abandoned::{self, Abandoned},
    claim::{self, OwnerKind},
    events, ipam,
    progress::obstacle,
    records::RecordOwner,
};

/// The drivers of the abandoned VMs that one object keeps records of, by annotation.
pub struct Cleanup {
    drivers: HashMap<String, Driver>,
    wake: Wake,
}

struct AbandonedOwner<'a, K> {
    client: &'a Client,
    object: &'a Mutex<&'a mut K>,
    record: Abandoned,
}

impl<K: RecordOwner> AbandonedOwner<'_, K> {
    async fn store(&self, keep: bool) -> kube::Result<()> {
        let mut object = self.object.lock().await;
        self.record.store(self.client, &mut **object, keep).await
    }
}

#[async_trait]
impl<K: RecordOwner> VmOwner for AbandonedOwner<'_, K> {
    async fn record(&mut self, claim: &Claim) -> Result<(), OwnerError> {
        self.record.claim = claim.clone();
        self.store(true).await.map_err(claim::owner_error)
    }

    async fn seed(&mut self, _claim: &Claim, _macs: &[Mac]) -> Result<Documents, OwnerError> {
        Err(OwnerError::Failed("an abandoned VM gets no seed".to_owned()))
    }
}

impl Cleanup {
    pub fn new(wake: Wake) -> Self {
        Self { drivers: HashMap::new(), wake }
    }

    /// Works on every record at once. Returns what is left, if anything, and when to come back.
    pub async fn advance(
        &mut self,
        context: &Context,
        object: &mut impl RecordOwner,
        site_of: impl Fn(&Claim) -> Option<(Arc<Site>, SiteSpec)>,
    ) -> kube::Result<(Option<ConditionDetail>, Option<Duration>)> {
        let mut records = Vec::new();
        let mut left = Vec::new();
        for record in abandoned::read(object) {
            let record = match record {
                Ok(record) => record,
                Err(damaged) => {
                    left.push(damaged.message);
                    continue;
                }
            };
            match give_back(context, &record).await? {
                OwnerState::Gone => records.push(record),
                OwnerState::Deleting => left.push(describe(&record, "its object has yet to go")),
                OwnerState::Unknown => left.push(describe(
                    &record,
                    "an object of its name has a claim that cannot be read",
                )),
                OwnerState::Restored => {
                    record.store(&context.client, object, false).await?;
                    let Claim { vmid, owner, .. } = &record.claim;
                    let note = format!("VM {vmid} stays, as {owner} has been restored");
                    context.announce(object, "VMReclaimed", &note).await;
                }
            }
        }
        abandoned::enter(context, object);

        let announcer = object.clone();
        let mut earlier = std::mem::take(&mut self.drivers);
        let shared = Mutex::new(&mut *object);
        let reconciles = records.into_iter().map(|record| {
            let mut driver =
                earlier.remove(&record.key()).unwrap_or_else(|| Driver::new(self.wake.clone()));
            let goal = Goal::Delete(record.teardown(&announcer));
            let mut vm_owner = AbandonedOwner { client: &context.client, object: &shared, record };
            let site = site_of(&vm_owner.record.claim);
            async move {
                let mut report = None;
                if let Some((site, spec)) = site
                    && let Ok(want) = vm_owner.record.desired(context, &spec, goal)
                {
                    report = Some(driver.advance(&site, want, &mut vm_owner).await);
                }
                (vm_owner, driver, report)
            }
        });

        let mut released = Vec::new();
        let mut retry_after = None;
        for (vm_owner, driver, report) in join_all(reconciles).await {
            self.drivers.insert(vm_owner.record.key(), driver);
            if let Some(report) = &report {
                events::announce(context, &announcer, report).await;
                retry_after = retry_after.into_iter().chain(report.retry_after).min();
            }
            match report.map(|report| report.progress) {
                Some(Progress::Released) => released.push(vm_owner),
                progress => {
                    let why = match progress.as_ref().and_then(obstacle) {
                        Some(detail) => detail.message,
                        None => "it is being destroyed".to_owned(),
                    };
                    left.push(describe(&vm_owner.record, &why));
                }
            }
        }
        for vm_owner in released {
            vm_owner.store(false).await?;
        }
        let message = format!("{}. Removing an annotation gives its VM up", left.join(". "));
        Ok((
            (!left.is_empty()).then(|| ConditionDetail::new(Reason::VMAbandoned, message)),
            retry_after,
        ))
    }
}

fn describe(record: &Abandoned, state: &str) -> String {
    let Claim { vmid, owner, .. } = &record.claim;
    format!("VM {vmid} of {} (annotation {}): {state}", owner.name, record.key())
}

/// What has become of the object that abandoned a VM.
enum OwnerState {
    Gone,
    /// The object still has our finalizer, so its own reconciles deal with the VM.
    Deleting,
    /// An object of its name has a claim that cannot be read, and may be for this VM.
    Unknown,
    /// The object is back from a backup, and wants its VM.
    Restored,
}

/// Looks for the owner of `record`'s VM, and gives it its addresses back if it has been restored.
async fn give_back(context: &Context, record: &Abandoned) -> kube::Result<OwnerState> {
    if record.claim.owner.kind == ProxmoxMachine::kind(&()) {
        give_back_to::<ProxmoxMachine>(context, &record.claim).await
    } else {
        give_back_to::<ProxmoxVM>(context, &record.claim).await
    }
}

async fn give_back_to<K: OwnerKind>(context: &Context, claim: &Claim) -> kube::Result<OwnerState> {
    // A cache may not show a restore yet.
    let api = K::Scope::api::<K>(context.client.clone(), &claim.owner.namespace);
    let namesake = api.get_opt(&claim.owner.name).await?;
    if namesake.as_ref().is_some_and(|it| claim::uuid(it).is_none() && claim::stored(it).is_err()) {
        return Ok(OwnerState::Unknown);
    }
    let Some(owner) = namesake.filter(|it| claim::uuid(it) == Some(claim.uuid)) else {
        return Ok(OwnerState::Gone);
    };
    if !owner.is_deleting() {
        ipam::hand_back(context, &owner, &claim.uuid.to_string()).await?;
        Ok(OwnerState::Restored)
    } else if owner.has_finalizer(K::FINALIZER) {
        Ok(OwnerState::Deleting)
    } else {
        Ok(OwnerState::Gone)
    }
}
