//! Records of VMs whose owners were released first. A machine's is kept by its ProxmoxCluster, and a
//! ProxmoxVM's by an object that is made for it, so that each is moved and restored like any other.

use std::{net::IpAddr, sync::Arc, time::Duration};

use capve_api::{keys, site::SiteSpec};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_site::AddressHolder;
use capve_spec::fields::is_annotated_true;
use capve_vm::{
    Address, AddressUse, Binding, Claim, Desired, DiskEntry, Disposal, Goal, Owner, Teardown,
};
use kube::Client;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::{DisplayFromStr, serde_as};

use crate::{
    Context, claim, identity,
    records::{self, RecordOwner},
};

/// Longer than any reconcile that began before a record was written.
const HAND_OVER_TTL: Duration = Duration::from_secs(30);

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
    #[serde(default, skip_serializing_if = "is_destroy")]
    pub disposal: Disposal,
}

fn is_destroy(disposal: &Disposal) -> bool {
    *disposal == Disposal::Destroy
}

impl Abandoned {
    pub fn new(claim: Claim, teardown: Teardown, mut addresses: Vec<IpAddr>) -> Self {
        addresses.sort();
        addresses.dedup();
        Self {
            claim,
            addresses,
            lift_protection: teardown.lift_protection,
            destroy_attached_disks: teardown.destroy_attached_disks,
            disks: teardown.disks,
            disposal: teardown.disposal,
        }
    }

    /// The abandoned VM as a holder of addresses. It starts again with its node, and would then
    /// share them with whoever got them.
    fn address_holder(&self, record_owner: &Owner) -> AddressHolder {
        let Claim { site, vmid, nics, .. } = &self.claim;
        let networks = match nics {
            Some(nics) => Vec::from_iter(nics.iter().map(|nic| Some(nic.network.clone()))),
            None => vec![None],
        };
        let mut uses = self.claim.addresses();
        for ip in &self.addresses {
            let address = Address::Ip(*ip);
            if uses.iter().all(|known| known.address != address) {
                let on = |network| AddressUse { address, site: *site, network, pool: None };
                uses.extend(networks.iter().cloned().map(on));
            }
        }
        let description = format!(
            "abandoned VM {vmid}; if its node is gone for good, remove the annotation {} from {record_owner}",
            self.key()
        );
        AddressHolder { description, uses }
    }

    pub fn key(&self) -> String {
        format!("{}{}", keys::ABANDONED_PREFIX, self.claim.uuid)
    }

    /// How the abandoned VM is to go. Its owner is gone, so there is nothing for the guest to
    /// finish.
    pub fn teardown(&self, record_owner: &impl Object) -> Teardown {
        Teardown {
            disposal: self.disposal,
            grace: Duration::ZERO,
            lift_protection: self.lift_protection,
            destroy_attached_disks: self.destroy_attached_disks
                || is_annotated_true(record_owner, keys::DESTROY_ATTACHED_DISKS),
            disks: self.disks.clone(),
        }
    }

    /// What the driver is asked to do, in the name of the object that has gone.
    pub fn desired(
        &self,
        context: &Context,
        site: &SiteSpec,
        goal: Goal,
    ) -> Result<Desired, ConditionDetail> {
        let owner = self.claim.owner.clone();
        let uid = self.claim.holder.clone().unwrap_or_default();
        let binding = Binding::Claim(self.claim.clone().into());
        let want = Desired {
            concurrency: capve_spec::site::concurrency(site),
            ..Desired::new(owner, uid, &context.scope.installation, binding, goal)
        };
        identity::restrict(context, site, None, want)
    }

    /// Adds or replaces this record, or with `keep` false removes it, if its owner is still as it was read.
    pub async fn store(
        &self,
        client: &Client,
        record_owner: &mut impl RecordOwner,
        keep: bool,
    ) -> kube::Result<()> {
        let value = keep.then(|| json!(self).to_string());
        records::write(client, record_owner, &[(&self.key(), value)]).await
    }
}

pub fn read(record_owner: &impl RecordOwner) -> Vec<Result<Abandoned, ConditionDetail>> {
    let all = records::of(record_owner);
    let records = all.iter().filter(|(key, _)| key.starts_with(keys::ABANDONED_PREFIX));
    let parsed = records.map(|(key, json)| {
        let record = serde_json::from_str::<Abandoned>(json).ok().filter(|record| record.key() == *key);
        let problem = match record {
            Some(record) if record.claim.owner.namespace == record_owner.namespace_name() => return Ok(record),
            Some(_) => "it is for a VM of another namespace; remove it",
            None => "it is damaged or from a newer CAPVE; restore it, or destroy the VM by hand and remove it",
        };
        Err(ConditionDetail::invalid(&format!("annotation {key}"), problem))
    });
    parsed.collect()
}

/// Tells the reservations which VMIDs and addresses `record_owner` holds, and returns the records.
pub fn enter(context: &Context, record_owner: &impl RecordOwner) -> Vec<Abandoned> {
    let records: Vec<_> = read(record_owner).into_iter().flatten().collect();
    set_held(context, claim::owner(record_owner), &records);
    records
}

/// Frees what an object that is gone has held.
pub fn forget(context: &Context, record_owner: &impl RecordOwner) {
    set_held(context, claim::owner(record_owner), &[]);
}

/// Holds the addresses of `record` from before its owner goes until every reconcile of
/// `record_owner` has seen it.
pub fn hold_at_once(context: &Arc<Context>, record_owner: &impl RecordOwner, record: &Abandoned) {
    let context = context.clone();
    let owner = record.claim.owner.clone();
    let reservations = context.sites.reservations();
    reservations
        .addresses
        .set_abandoned(owner.clone(), vec![record.address_holder(&claim::owner(record_owner))]);
    tokio::spawn(async move {
        tokio::time::sleep(HAND_OVER_TTL).await;
        context.sites.reservations().addresses.set_abandoned(owner, Vec::new());
    });
}

fn set_held(context: &Context, record_owner: Owner, records: &[Abandoned]) {
    let reservations = context.sites.reservations();
    let holders = records.iter().map(|record| record.address_holder(&record_owner)).collect();
    reservations.addresses.set_abandoned(record_owner.clone(), holders);
    reservations.set_abandoned(record_owner, records.iter().map(|record| &record.claim));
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
