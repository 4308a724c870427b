//! Gathers what a machine's seed is made from.

use std::hash::{DefaultHasher, Hash, Hasher};

use capve_api::{ProxmoxMachine, conditions::Reason};
use capve_cloudinit::{Bootstrap, CloudConfig, Network};
use capve_controller::{
    Context, Finding,
    abandoned::Abandoned,
    ipam,
    translate::{self, Leases},
};

use crate::relatives::Relatives;

pub struct Makings {
    pub bootstrap: Bootstrap,
    pub user_config: CloudConfig,
    pub ssh_keys: Vec<String>,
    pub network: Network,
}

impl Makings {
    /// Claims the addresses that are missing, unless the machine `is_born`.
    pub async fn gather(
        context: &Context,
        object: &ProxmoxMachine,
        relatives: &Relatives,
        is_born: bool,
    ) -> Result<Self, Finding> {
        let bootstrap = relatives.bootstrap(context).await?;
        let user_config = translate::user_config(&object.spec);
        let ssh_keys = object.spec.ssh_authorized_keys.clone().unwrap_or_default();
        let is_only_keys = !ssh_keys.is_empty() && object.spec.cloud_init.is_none();
        if !(user_config.is_empty()
            || bootstrap.is_cloud_config()
            || (is_only_keys && bootstrap.is_ignition()))
        {
            let field = if is_only_keys { "sshAuthorizedKeys" } else { "cloudInit.user" };
            return Err(Finding::new(
                Reason::InvalidSpec,
                format_args!(
                    "{field} cannot be merged with bootstrap data that is not cloud-config; remove it"
                ),
            ));
        }
        Ok(Self {
            network: network(context, object, is_born).await?,
            user_config,
            ssh_keys,
            bootstrap,
        })
    }

    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.bootstrap, &self.user_config, &self.network).hash(&mut hasher);
        hasher.finish()
    }

    /// An abandoned VM starts again with its node, and would then share the address.
    pub fn check_addresses(&self, abandoned: &[Abandoned]) -> Result<(), Finding> {
        for address in self.network.static_addresses() {
            if let Some(holder) =
                abandoned.iter().find(|record| record.addresses.contains(&address))
            {
                let (vmid, key) = (holder.claim.vmid, holder.key());
                let message = format!(
                    "abandoned VM {vmid} has the address {address}; if its node is gone for good, remove the ProxmoxCluster's annotation {key}"
                );
                return Err(Finding::new(Reason::AddressHeld, message));
            }
        }
        Ok(())
    }
}

/// The guest's network, with its addresses from pools. All of those are claimed in one pass.
pub async fn network(
    context: &Context,
    object: &ProxmoxMachine,
    is_born: bool,
) -> Result<Network, Finding> {
    let (mut leases, mut findings) = (Leases::new(), Vec::new());
    for wish in translate::address_wishes(&object.spec) {
        match ipam::lease(context, object, &wish, is_born).await {
            Ok(lease) => drop(leases.insert(wish.purpose, lease)),
            Err(finding) => findings.push(finding),
        }
    }
    match findings.into_iter().min_by_key(|finding| !finding.is_fault()) {
        Some(finding) => Err(finding),
        None => translate::network(&object.spec, &leases),
    }
}
