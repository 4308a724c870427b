//! Which failure domain a machine belongs in, and which its VM is in.

use capve_api::{ProxmoxCluster, ProxmoxMachine, conditions::Reason};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_site::Site;
use capve_spec::ResolvedFailureDomain;
use capve_vm::{Binding, Stage, Vm};

use crate::related::RelatedObjects;

pub struct Topology {
    pub domain: Option<String>,
    pub region: Option<String>,
    /// Whether the VM is in its failure domain, or `None` for a machine that belongs in none.
    pub in_failure_domain: Option<Result<(), ConditionDetail>>,
}

/// The domain that leads to the machine's VM. A claim keeps the one that it was made in.
pub fn domain_of(
    object: &ProxmoxMachine,
    related: &RelatedObjects,
    binding: &Binding,
) -> Result<ResolvedFailureDomain, ConditionDetail> {
    let cluster = related.proxmox_cluster()?;
    let status = object.status.clone().unwrap_or_default();
    let outside = ResolvedFailureDomain::outside(cluster);
    let found = match (binding.claim(), &related.failure_domain) {
        (Some(claim), _) => match ResolvedFailureDomain::find(cluster, claim.domain.as_deref()) {
            // The claim names its Proxmox cluster, so looking in the wrong one does no harm. If the
            // domain was only renamed, the one that now has the VM's node takes its place.
            Err(_) if claim.stage > Stage::Claimed || object.is_deleting() => {
                let node = status.node.and_then(|node| node.parse().ok());
                let replacement = outside.containing(cluster, node.as_ref().unwrap_or(&claim.node));
                ResolvedFailureDomain::find(cluster, replacement.as_deref())
            }
            found => found,
        },
        // With no claim, a search of the wrong Proxmox would show the VM to be gone.
        (None, _) if let Some(last) = &status.failure_domain => {
            ResolvedFailureDomain::named(cluster, last)
        }
        (None, None) if related.machine.is_none() && ResolvedFailureDomain::span_sites(cluster) => {
            return Err(ConditionDetail::new(
                Reason::WaitingForOwner,
                "waiting for the Machine, whose failure domain tells which Proxmox has the VM",
            ));
        }
        (None, asked) => ResolvedFailureDomain::find(cluster, asked.as_deref()),
    };
    Ok(found?)
}

impl Topology {
    pub fn of(
        vm: &Vm,
        own_domain: &ResolvedFailureDomain,
        site: &Site,
        cluster: &ProxmoxCluster,
        related: &RelatedObjects,
    ) -> Self {
        let domain = own_domain.containing(cluster, &vm.node);
        let asked = related.failure_domain.as_deref();
        let asked = asked.filter(|_| ResolvedFailureDomain::are_published(cluster));
        let in_failure_domain =
            asked.map(|asked| check_domain(vm, domain.as_deref(), asked, cluster));
        Self {
            region: own_domain.site.region.clone().or_else(|| site.reader.name()),
            domain,
            in_failure_domain,
        }
    }
}

/// Checks that `vm`, which is in the domain `found`, is in the one that was `asked` for.
fn check_domain(
    vm: &Vm,
    found: Option<&str>,
    asked: &str,
    cluster: &ProxmoxCluster,
) -> Result<(), ConditionDetail> {
    ResolvedFailureDomain::find(cluster, Some(asked))?;
    if found == Some(asked) {
        return Ok(());
    }
    let message = format!(
        "the VM is on {}, outside the failure domain {asked}; migrate it back, or delete the Machine to have it replaced",
        vm.node
    );
    Err(ConditionDetail::new(Reason::LeftFailureDomain, message))
}
