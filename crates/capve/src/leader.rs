//! Leader election on a Lease. Each write to it is guarded by its `resourceVersion`, and the right
//! to write to Proxmox lasts only as long as the last renewal that got through.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use capve_controller::Scope;
use capve_runtime::Object;
use capve_site::Fence;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

/// How long after the last renewal a standby takes over, in seconds.
const LEASE_SECONDS: i32 = 15;
/// How long after it we stop. The difference is the margin for clocks that disagree.
const WRITE_FOR: Duration = Duration::from_secs(12);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const STANDBY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Election {
    client: Client,
    name: String,
    identity: String,
    fence: Fence,
}

impl Election {
    /// Stands for the Lease of `scope`, in the Pod's or the kubeconfig's namespace, until this
    /// manager leads. The fence is closed meanwhile.
    pub async fn win(client: Client, scope: &Scope, fence: Fence) -> Result<Self> {
        fence.allow_until(Instant::now());
        // Managers of different scopes handle different objects, and so do not compete.
        let name = format!("capve-manager{}", scope.suffix());
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "capve".to_owned());
        let identity = format!("{host}_{}", uuid::Uuid::new_v4());
        let election = Self { client, name, identity, fence };

        tracing::info!(lease = election.name, "waiting for the lease");
        loop {
            match election.renew().await {
                Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_not_found() => {
                    let namespace = election.client.default_namespace();
                    return Err(kube::Error::Api(status))
                        .context(format!("cannot use the Lease {namespace}/{}", election.name));
                }
                Err(error) => tracing::debug!(%error, "cannot take the lease; retrying"),
                Ok(()) => {}
            }
            if !election.fence.is_closed() {
                tracing::info!(identity = election.identity, "leading");
                return Ok(election);
            }
            sleep(STANDBY_INTERVAL).await;
        }
    }

    /// Renews the Lease. Ends, with an error, when this manager may no longer write.
    pub async fn hold(&self) -> Result<()> {
        while !self.fence.is_closed() {
            let next = Instant::now() + RENEW_INTERVAL;
            // A renewal that fails moves nothing, so the time that is left runs out.
            let _ = timeout(2 * RENEW_INTERVAL, self.renew()).await;
            if !self.fence.is_closed() {
                tokio::time::sleep_until(next).await;
            }
        }
        bail!("lost the Lease {}; stopping, so that another manager can take over", self.name)
    }

    /// Gives the Lease up, so that the next manager need not wait for it to run out.
    pub async fn leave(self) {
        self.fence.allow_until(Instant::now());
        let release = async {
            let lease = self.leases().get(&self.name).await?;
            if lease.spec.as_ref().is_some_and(|spec| self.is_holder(spec)) {
                lease
                    .patch_unchanged(&self.client, json!({"spec": {"holderIdentity": null}}))
                    .await?;
            }
            Ok::<_, kube::Error>(())
        };
        let _ = timeout(RENEW_INTERVAL, release).await;
    }

    /// Takes or renews the Lease, unless it is another's, and moves the fence to match.
    async fn renew(&self) -> kube::Result<()> {
        let began = Instant::now();
        let now = Timestamp::now();
        let stored = self.leases().get_opt(&self.name).await?;
        let mut lease = stored.clone().unwrap_or_default();
        let spec = lease.spec.get_or_insert_default();
        if !self.is_holder(spec) {
            self.fence.allow_until(began);
            if is_held(spec, now) {
                return Ok(());
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(MicroTime(now));
        }
        spec.renew_time = Some(MicroTime(now));
        spec.lease_duration_seconds = Some(LEASE_SECONDS);
        if stored.is_some() {
            lease.patch_unchanged(&self.client, json!({"spec": lease.spec})).await?;
        } else {
            lease.metadata.name = Some(self.name.clone());
            self.leases().create(&Default::default(), &lease).await?;
        }
        self.fence.allow_until(began + WRITE_FOR);
        Ok(())
    }

    fn leases(&self) -> Api<Lease> {
        Api::default_namespaced(self.client.clone())
    }

    fn is_holder(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.identity)
    }
}

/// Whether the Lease has a holder whose time has not run out.
fn is_held(spec: &LeaseSpec, now: Timestamp) -> bool {
    let life = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
        && spec.renew_time.as_ref().is_some_and(|renewed| now.duration_since(renewed.0) < life)
}
