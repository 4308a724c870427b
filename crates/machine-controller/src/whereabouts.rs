//! Which failure domain a machine belongs in, and which its VM is in.

use capve_api::{ProxmoxCluster, ProxmoxMachine, conditions::Reason};
use capve_controller::{Domain, Finding, Object, site_spec::given};
use capve_site::Site;
use capve_vm::{Record, Stage, Vm};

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
    record: &Record,
) -> Result<Domain, Finding> {
    let cluster = relatives.proxmox_cluster()?;
    match (record.claim(), &relatives.machine) {
        (Some(claim), _) => match Domain::find(cluster, claim.domain.as_deref()) {
            // The claim names its Proxmox cluster, so looking in the wrong one does no harm.
            Err(_) if claim.stage > Stage::Claimed || object.is_deleting() => {
                Ok(Domain::outside(cluster))
            }
            found => found,
        },
        (None, Some(machine)) => Domain::find(cluster, given(&machine.spec.failure_domain)),
        (None, None) if Domain::span_sites(cluster) => Err(Finding::new(
            Reason::WaitingForOwner,
            "waiting for the Machine, whose failure domain tells which Proxmox has the VM",
        )),
        (None, None) => Ok(Domain::outside(cluster)),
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
        let asked = relatives.machine.as_ref().and_then(|it| given(&it.spec.failure_domain));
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
