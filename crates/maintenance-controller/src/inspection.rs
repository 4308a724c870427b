//! Asks Proxmox what would hinder the migration of one VM.

use std::collections::BTreeMap;

use capve_controller::{Context, connection};
use capve_diagnosis::ConditionDetail;
use capve_proxmox::{Error, NodeName};
use capve_scheduler::NodeList;
use capve_site::{Site, intervals::POLL_INTERVAL};
use capve_vm::{Identity, Mobility, Target};
use futures::future::join_all;
use tokio::time::Instant;

use crate::owners::Owned;

#[derive(Clone)]
pub struct Inspection {
    pub at: Instant,
    pub node: NodeName,
    pub result: Result<Findings, Uninspected>,
}

#[derive(Clone)]
pub struct Findings {
    pub mobility: Mobility,
    /// The nodes of the HA group that the VM has joined.
    pub ha_nodes: Option<NodeList>,
}

/// Why nothing was found out.
#[derive(Clone)]
pub enum Uninspected {
    /// The VM on the claimed VMID is not the owner's.
    Stranger,
    /// The credentials may not migrate it, or do not work.
    Refused(String),
    /// A read has failed, which may pass.
    Failed(String),
}

impl From<Error> for Uninspected {
    fn from(error: Error) -> Self {
        let message = ConditionDetail::from(&error).message;
        match error {
            Error::Forbidden(_) | Error::Unauthorized(_) | Error::Untrusted(_) => {
                Self::Refused(message)
            }
            _ => Self::Failed(message),
        }
    }
}

impl From<ConditionDetail> for Uninspected {
    fn from(detail: ConditionDetail) -> Self {
        Self::Refused(detail.message)
    }
}

/// Inspects the VM of `owned`, which is listed on `node`, with its owner's credentials.
pub async fn inspect(context: &Context, owned: &Owned, node: &NodeName) -> Inspection {
    let result = read(context, owned, node).await;
    Inspection { at: Instant::now(), node: node.clone(), result }
}

async fn read(context: &Context, owned: &Owned, node: &NodeName) -> Result<Findings, Uninspected> {
    let claim = &owned.claim;
    let (domain, rules) = owned.rules(context)?;
    let site = connection::connect(context, &claim.owner.namespace, &domain.site).await?;
    let vm = site.reader.read_vm(node, claim.vmid).await?;
    if Identity::of(&vm.config, claim, &context.scope.installation, &owned.uid()) != Identity::Ours
    {
        return Err(Uninspected::Stranger);
    }
    let check = site.client.migration_check(node, claim.vmid).await?;
    let cpu = site.reader.host_cpu(node).await?;
    let inventory = site.reader.inventory(POLL_INTERVAL).await?;
    let others = inventory.nodes.iter().filter(|other| other.node != *node);
    let targets = others.map(async |other| {
        let target = if other.is_online() {
            read_target(&site, &other.node).await
        } else {
            Err("it is offline".to_owned())
        };
        (other.node.clone(), target)
    });
    let targets = BTreeMap::from_iter(join_all(targets).await);
    let ha_nodes = match rules.ha.and_then(|ha| ha.group) {
        Some(group) => site.reader.ha_group(&group).await?,
        None => None,
    };
    Ok(Findings { mobility: Mobility { vm, check, cpu, targets }, ha_nodes })
}

async fn read_target(site: &Site, node: &NodeName) -> Result<Target, String> {
    let read = async {
        Ok(Target {
            cpu: site.reader.host_cpu(node).await?,
            bridges: site.reader.bridges(node).await?,
        })
    };
    site.reader.unresponsive_nodes.ask(node, read).await
}
