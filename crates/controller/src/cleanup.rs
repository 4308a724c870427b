//! Disposes of abandoned VMs, with the same driver and the same checks as any other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_api::conditions::Reason;
use capve_cloudinit::Documents;
use capve_proxmox::Mac;
use capve_site::{Driver, Keeper, KeeperError, Progress, Site, Wake};
use capve_vm::{Claim, Concurrency, Desired, Goal};
use futures::future::join_all;
use kube::Client;
use tokio::sync::Mutex;

use crate::{
    Context, Finding,
    abandoned::{self, Abandoned},
    claim, events,
    records::RecordOwner,
};

/// The drivers of the abandoned VMs that one object keeps records of, by annotation.
pub struct Cleanup {
    drivers: HashMap<String, Driver>,
    wake: Wake,
}

struct RecordKeeper<'a, K> {
    client: &'a Client,
    object: &'a Mutex<&'a mut K>,
    record: Abandoned,
}

impl<K: RecordOwner> RecordKeeper<'_, K> {
    async fn store(&self, keep: bool) -> kube::Result<()> {
        let mut object = self.object.lock().await;
        self.record.store(self.client, &mut **object, keep).await
    }
}

#[async_trait]
impl<K: RecordOwner> Keeper for RecordKeeper<'_, K> {
    async fn record(&mut self, claim: &Claim) -> Result<(), KeeperError> {
        self.record.claim = claim.clone();
        self.store(true).await.map_err(claim::keeper_error)
    }

    async fn seed(&mut self, _claim: &Claim, _macs: &[Mac]) -> Result<Documents, KeeperError> {
        Err(KeeperError::Failed("an abandoned VM gets no seed".to_owned()))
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
        site_of: impl Fn(&Claim) -> Option<(Arc<Site>, Concurrency)>,
    ) -> kube::Result<(Option<Finding>, Option<Duration>)> {
        let records = abandoned::enter(context, object);
        let mut left: Vec<_> = abandoned::read(object)
            .into_iter()
            .filter_map(Result::err)
            .map(|damaged| damaged.message)
            .collect();
        let (announcer, mut earlier) = (object.clone(), std::mem::take(&mut self.drivers));
        let shared = Mutex::new(&mut *object);
        let passes = records.into_iter().map(|record| {
            let mut driver =
                earlier.remove(&record.key()).unwrap_or_else(|| Driver::new(self.wake.clone()));
            let goal = Goal::Delete(record.teardown(&announcer));
            let mut keeper = RecordKeeper { client: &context.client, object: &shared, record };
            let site = site_of(&keeper.record.claim);
            async move {
                let mut report = None;
                if let Some((site, concurrency)) = site {
                    let want = Desired { concurrency, ..keeper.record.desired(context, goal) };
                    report = Some(driver.advance(&site, want, &mut keeper).await);
                }
                (keeper, driver, report)
            }
        });

        let (mut released, mut retry_after) = (Vec::new(), None);
        for (keeper, driver, report) in join_all(passes).await {
            self.drivers.insert(keeper.record.key(), driver);
            if let Some(report) = &report {
                events::announce(context, &announcer, report).await;
                retry_after = retry_after.into_iter().chain(report.retry_after).min();
            }
            let Claim { vmid, owner, .. } = &keeper.record.claim;
            match report.map(|report| report.progress) {
                Some(Progress::Released) => released.push(keeper),
                progress => {
                    let why = progress
                        .as_ref()
                        .and_then(Finding::of)
                        .map_or("it is being destroyed".to_owned(), |finding| finding.message);
                    left.push(format!(
                        "VM {vmid} of {} (annotation {}): {why}",
                        owner.name,
                        keeper.record.key()
                    ));
                }
            }
        }
        for keeper in released {
            keeper.store(false).await?;
        }
        let message = format!("{}. Removing an annotation gives its VM up", left.join(". "));
        Ok(((!left.is_empty()).then(|| Finding::new(Reason::VMAbandoned, message)), retry_after))
    }
}
