//! Records of VMs whose machines were released first. Each is an annotation on the ProxmoxCluster,
//! so that it moves and is restored with it.

use std::{net::IpAddr, time::Duration};

use capve_api::{ProxmoxCluster, keys};
use capve_vm::{Claim, Desired, DiskEntry, Disposal, ExistingVm, Goal, Record, Teardown};
use kube::Client;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::{DisplayFromStr, serde_as};

use crate::{Context, Finding, Object, claim, records};

/// Stored as JSON. Every later release must be able to read it; the claim in it names the format.
#[serde_as]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Abandoned {
    #[serde_as(as = "DisplayFromStr")]
    pub claim: Claim,
    /// The guest would come back with these.
    pub addresses: Vec<IpAddr>,
    pub lift_protection: bool,
    pub destroy_attached_disks: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<DiskEntry>,
}

impl Abandoned {
    pub fn key(&self) -> String {
        format!("{}{}", keys::ABANDONED_PREFIX, self.claim.uuid)
    }

    /// Its Node is gone, so there is nothing for the guest to finish.
    pub fn teardown(&self, cluster: &ProxmoxCluster) -> Teardown {
        Teardown {
            disposal: Disposal::Destroy,
            grace: Duration::ZERO,
            lift_protection: self.lift_protection,
            destroy_attached_disks: self.destroy_attached_disks
                || cluster.is_annotated_true(keys::DESTROY_ATTACHED_DISKS),
            disks: self.disks.clone(),
        }
    }

    /// What the driver is asked to do, in the name of the object that has gone.
    pub fn desired(&self, context: &Context, goal: Goal) -> Desired {
        Desired {
            owner: self.claim.owner.clone(),
            uid: self.claim.holder.clone().unwrap_or_default(),
            installation: context.scope.installation.clone(),
            existing_vm: ExistingVm::Wait,
            record: Record::Claim(self.claim.clone().into()),
            goal,
            seed_removable: false,
            domain: None,
            may_be_enrolled: false,
            concurrency: Default::default(),
            target: None,
        }
    }

    /// Adds or replaces this record, or with `keep` false removes it, if the cluster is still as it was read.
    pub async fn store(
        &self,
        client: &Client,
        cluster: &mut ProxmoxCluster,
        keep: bool,
    ) -> kube::Result<()> {
        let value = keep.then(|| json!(self).to_string());
        records::write(client, cluster, &[(&self.key(), value)]).await
    }
}

pub fn read(cluster: &ProxmoxCluster) -> Vec<Result<Abandoned, Finding>> {
    let all = records::of(cluster);
    let records = all.iter().filter(|(key, _)| key.starts_with(keys::ABANDONED_PREFIX));
    let parsed = records.map(|(key, json)| {
        let record = serde_json::from_str::<Abandoned>(json).ok().filter(|record| record.key() == *key);
        record.ok_or_else(|| Finding::invalid(&format!("annotation {key}"), "it is damaged or from a newer CAPVE; restore it, or destroy the VM by hand and remove it"))
    });
    parsed.collect()
}

/// Tells the books which VMIDs `cluster` holds, and returns the records.
pub fn enter(context: &Context, cluster: &ProxmoxCluster) -> Vec<Abandoned> {
    let records: Vec<_> = read(cluster).into_iter().flatten().collect();
    context
        .sites
        .books()
        .set_abandoned(claim::owner(cluster), records.iter().map(|record| &record.claim));
    records
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users have stored this format. Never change it here: add the next one beside it.
    #[test]
    fn format_1_opens_whole() {
        let site = ["01"; 32].join(":");
        let claim = format!(
            r#"{{"version":1,"owner":"ProxmoxMachine/ns/m","uuid":"0b5f6e0a-1111-4222-8333-444455556666","site":"{site}","node":"pve1","vmid":120,"stage":"Started"}}"#
        );
        let stored = json!({"claim": claim, "addresses": ["192.0.2.5"], "liftProtection": true, "destroyAttachedDisks": false});
        let record: Abandoned = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(record.claim, claim.parse().unwrap());
        let mut written = json!(record);
        written["claim"] = json!(claim);
        assert_eq!(written, stored);
    }
}
