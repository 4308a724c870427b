//! Who, in the management cluster, lays claim to which VM.

use std::collections::HashMap;

use capve_api::{ProxmoxCluster, ProxmoxMachine, ProxmoxVM};
use capve_controller::{abandoned, claim};
use capve_runtime::kubernetes;
use capve_vm::uuid_of_provider_id;
use kube::{Api, api::ListParams};
use uuid::Uuid;

use super::NoAnswer;

/// For each SMBIOS UUID, the objects that have it. Copies of an object share one.
#[derive(Default)]
pub struct Owners(HashMap<Uuid, Vec<String>>);

impl Owners {
    /// Adds those that the management cluster has now, in every namespace.
    pub async fn read(&mut self) -> Result<(), NoAnswer> {
        let refused = |error: kube::Error| {
            NoAnswer(format!(
                "cannot list ProxmoxMachines, ProxmoxVMs and ProxmoxClusters in every namespace: {error}; point KUBECONFIG at the management cluster"
            ))
        };
        let client = kubernetes::default_client().await.map_err(refused)?;
        let all = ListParams::default();
        // Machines first: one that is abandoned meanwhile has its record before it goes.
        for machine in
            Api::<ProxmoxMachine>::all(client.clone()).list(&all).await.map_err(refused)?
        {
            if let Some(Ok(uuid)) = machine.spec.provider_id.as_deref().map(uuid_of_provider_id) {
                self.0.entry(uuid).or_default().push(claim::owner(&machine).to_string());
            }
        }
        let vms = match Api::<ProxmoxVM>::all(client.clone()).list(&all).await {
            // The manager may be older than this program.
            Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
            listed => listed.map_err(refused)?.items,
        };
        for claim in vms.iter().flat_map(claim::stored).flatten() {
            self.0.entry(claim.uuid).or_default().push(claim.owner.to_string());
        }
        for record in vms.iter().flat_map(abandoned::read).flatten() {
            self.0.entry(record.claim.uuid).or_default().push(record.claim.owner.to_string());
        }
        for cluster in Api::<ProxmoxCluster>::all(client).list(&all).await.map_err(refused)? {
            for record in abandoned::read(&cluster).into_iter().flatten() {
                self.0.entry(record.claim.uuid).or_default().push(record.claim.owner.to_string());
            }
        }
        Ok(())
    }

    /// Whether an object has `uuid`; if a `stamp` names one, that object.
    pub fn has(&self, uuid: Uuid, stamp: Option<&str>) -> bool {
        self.0.get(&uuid).is_some_and(|owners| {
            stamp.is_none_or(|stamp| owners.iter().any(|owner| owner == stamp))
        })
    }
}
