//! Leader election on a Lease.
//!
//! The library acquires and renews. It does not say when renewals have stopped getting through, so
//! the Lease is also read back, and the right to write lasts only as long as what it shows.

mod guard;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use capve_controller::Scope;
use capve_site::Fence;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

/// A standby takes over this long after the last renewal.
const LEASE_SECONDS: u64 = 15;
const RENEW_EVERY_SECONDS: u64 = 2;
/// We stop this long after it. The difference is the margin for clocks that disagree.
const WRITE_FOR: Duration = Duration::from_secs(12);
const READ_BACK_EVERY: Duration = Duration::from_secs(1);

pub struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    leads: watch::Receiver<bool>,
    renewer: JoinHandle<kube_lease_manager::Result<LeaseManager>>,
    fence: Fence,
}

impl Election {
    /// Stands for the Lease of `scope`, in the Pod's or the kubeconfig's namespace. Closes the fence.
    pub async fn join(client: Client, scope: &Scope, fence: Fence) -> Result<Self> {
        fence.allow_until(Instant::now());
        // Managers of different scopes handle different objects, and so do not compete.
        let (name, namespace) =
            (format!("capve-manager{}", scope.suffix()), client.default_namespace().to_owned());
        let identity = format!(
            "{}_{}",
            std::env::var("HOSTNAME").unwrap_or_else(|_| "capve".to_owned()),
            uuid::Uuid::new_v4()
        );
        let build = || {
            LeaseManagerBuilder::new(guard::guarded(client.clone(), identity.clone()), &name)
                .with_namespace(&namespace)
                .with_identity(&identity)
                .with_field_manager(format!(
                    "capve-{}",
                    identity.rsplit('_').next().unwrap_or_default()
                ))
                .with_duration(LEASE_SECONDS)
                .with_grace(LEASE_SECONDS - RENEW_EVERY_SECONDS)
                .build()
        };
        // Of two managers that start together, one fails to create the Lease, and then finds it.
        let manager = match build().await {
            Err(_) => build().await,
            built => built,
        };
        let (leads, renewer) = manager
            .with_context(|| format!("cannot use the Lease {namespace}/{name}"))?
            .watch()
            .await;
        Ok(Self { leases: Api::default_namespaced(client), name, identity, leads, renewer, fence })
    }

    /// Ends when this manager leads, and may write.
    pub async fn win(&mut self) -> Result<()> {
        tracing::info!(lease = self.name, "waiting for the lease");
        while self.fence.is_closed() {
            self.leads.wait_for(|leads| *leads).await?;
            self.read_back().await;
            if self.fence.is_closed() {
                sleep(READ_BACK_EVERY).await;
            }
        }
        tracing::info!(identity = self.identity, "leading");
        Ok(())
    }

    /// Ends, with an error, when this manager may no longer write.
    pub async fn hold(&self) -> Result<()> {
        while !self.fence.is_closed() {
            self.read_back().await;
            if !self.fence.is_closed() {
                sleep(READ_BACK_EVERY).await;
            }
        }
        bail!("lost the Lease {}; stopping, so that another manager can take over", self.name)
    }

    /// Gives the Lease up, so that the next manager need not wait for it to run out.
    pub async fn leave(self) {
        self.fence.allow_until(Instant::now());
        drop(self.leads);
        let _ = timeout(READ_BACK_EVERY, self.renewer).await;
    }

    /// A read that fails moves nothing, so the time that is left runs out.
    async fn read_back(&self) {
        let Ok(Ok(lease)) = timeout(2 * READ_BACK_EVERY, self.leases.get(&self.name)).await else {
            return;
        };
        let ours = lease.spec.filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity));
        let age = ours
            .and_then(|spec| spec.renew_time)
            .map(|renewed| jiff::Timestamp::now().duration_since(renewed.0).unsigned_abs());
        self.fence.allow_until(Instant::now() + WRITE_FOR.saturating_sub(age.unwrap_or(WRITE_FOR)));
    }
}
