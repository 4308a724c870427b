//! Which failure domain a machine belongs in, and which its VM is in.

use capve_api::{ProxmoxCluster, ProxmoxMachine, conditions::Reason};
use capve_controller::{Domain, Finding, Object};
use capve_site::Site;
use capve_vm::{Binding, Stage, Vm};

use crate::relatives::Relatives;

pub struct Whereabouts {
    pub domain: Option<String>,
    pub region: Option<String>,
    /// `None` for a machine that belongs in no failure domain.
    pub belonging: Option<Result<(), Finding>>,
}

/// The domain that leads to the machine's VM. A claim keeps the one that it was made in.
pub fn home(
    object: &ProxmoxMachine,
    relatives: &Relatives,
    binding: &Binding,
) -> Result<Domain, Finding> {
    let cluster = relatives.proxmox_cluster()?;
    let (status, outside) = (object.status.clone().unwrap_or_default(), Domain::outside(cluster));
    match (binding.claim(), &relatives.failure_domain) {
        (Some(claim), _) => match Domain::find(cluster, claim.domain.as_deref()) {
            // The claim names its Proxmox cluster, so looking in the wrong one does no harm. If the
            // domain was only renamed, the one that now has the VM's node takes its place.
            Err(_) if claim.stage > Stage::Claimed || object.is_deleting() => {
                let node = status.node.and_then(|node| node.parse().ok());
                let heir = outside.around(cluster, node.as_ref().unwrap_or(&claim.node));
                Domain::find(cluster, heir.as_deref())
            }
            found => found,
        },
        // With no claim, a search of the wrong Proxmox would show the VM to be gone.
        (None, _) if let Some(last) = &status.failure_domain => Domain::named(cluster, last),
        (None, None) if relatives.machine.is_none() && Domain::span_sites(cluster) => {
            Err(Finding::new(
                Reason::WaitingForOwner,
                "waiting for the Machine, whose failure domain tells which Proxmox has the VM",
            ))
        }
        (None, asked) => Domain::find(cluster, asked.as_deref()),
    }
}

impl Whereabouts {
    pub fn of(
        vm: &Vm,
        home: &Domain,
        site: &Site,
        cluster: &ProxmoxCluster,
        relatives: &Relatives,
    ) -> Self {
        let domain = home.around(cluster, &vm.node);
        let asked = relatives.failure_domain.as_deref();
        let belonging = asked.filter(|_| Domain::are_published(cluster)).map(|asked| {
            Domain::find(cluster, Some(asked))?;
            (domain.as_deref() == Some(asked)).then_some(()).ok_or_else(|| {
                let message = format!(
                    "the VM is on {}, outside the failure domain {asked}; migrate it back, or delete the Machine to have it replaced",
                    vm.node
                );
                Finding::new(Reason::LeftFailureDomain, message)
            })
        });
        Self { region: home.site.region.clone().or_else(|| site.name()), domain, belonging }
    }
}
