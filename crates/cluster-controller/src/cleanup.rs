//! Destroys the VMs of abandoned machines, with the same driver and the same checks as any other.

use std::{collections::HashMap, time::Duration};

use async_trait::async_trait;
use capve_api::{ProxmoxCluster, conditions::Reason};
use capve_cloudinit::Documents;
use capve_controller::{
    Context, Finding,
    abandoned::{self, Abandoned},
    claim, events, site_spec,
};
use capve_proxmox::Mac;
use capve_site::{Driver, Keeper, KeeperError, Progress, Wake};
use capve_vm::{Claim, Desired, Goal};
use futures::future::join_all;
use kube::Client;
use tokio::sync::Mutex;

use crate::links::Links;

/// The drivers of one cluster's abandoned VMs, by annotation.
pub struct Cleanup {
    drivers: HashMap<String, Driver>,
    wake: Wake,
}

struct RecordKeeper<'a> {
    client: &'a Client,
    cluster: &'a Mutex<&'a mut ProxmoxCluster>,
    record: Abandoned,
}

impl RecordKeeper<'_> {
    async fn store(&self, keep: bool) -> kube::Result<()> {
        let mut cluster = self.cluster.lock().await;
        self.record.store(self.client, &mut cluster, keep).await
    }
}

#[async_trait]
impl Keeper for RecordKeeper<'_> {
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
        cluster: &mut ProxmoxCluster,
        links: &Links,
    ) -> kube::Result<(Option<Finding>, Option<Duration>)> {
        let records = abandoned::enter(context, cluster);
        let mut left: Vec<_> = abandoned::read(cluster)
            .into_iter()
            .filter_map(Result::err)
            .map(|damaged| damaged.message)
            .collect();
        let (announcer, mut earlier) = (cluster.clone(), std::mem::take(&mut self.drivers));
        let shared = Mutex::new(&mut *cluster);
        let passes = records.into_iter().map(|record| {
            let mut driver =
                earlier.remove(&record.key()).unwrap_or_else(|| Driver::new(self.wake.clone()));
            let goal = Goal::Delete(record.teardown(&announcer));
            let mut keeper = RecordKeeper { client: &context.client, cluster: &shared, record };
            async move {
                let link = links.of(&keeper.record.claim.domain);
                let want = Desired {
                    concurrency: site_spec::concurrency(&link.domain.site),
                    ..keeper.record.desired(context, goal)
                };
                let report = match link.site() {
                    Some(site) => Some(driver.advance(site, want, &mut keeper).await),
                    None => None,
                };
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
