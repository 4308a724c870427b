//! What a seed is made from.

use std::hash::{DefaultHasher, Hash, Hasher};

use capve_api::{conditions::Reason, machine::ProxmoxMachineSpec};
use capve_cloudinit::{Bootstrap, CloudConfig, Documents, MetaData, Network, Seed};
use capve_proxmox::Mac;
use capve_vm::{Claim, provider_id};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use crate::{ConditionDetail, Context, translate};

pub struct SeedInputs {
    pub bootstrap: Bootstrap,
    pub network: Network,
    user_config: CloudConfig,
    ssh_keys: Vec<String>,
}

impl SeedInputs {
    /// With no network yet.
    pub fn new(spec: &ProxmoxMachineSpec, bootstrap: Bootstrap) -> Result<Self, ConditionDetail> {
        let user_config = translate::user_config(spec);
        let ssh_keys = spec.ssh_authorized_keys.clone().unwrap_or_default();
        let is_only_keys = !ssh_keys.is_empty() && spec.cloud_init.is_none();
        if !(user_config.is_empty()
            || bootstrap.is_cloud_config()
            || (is_only_keys && bootstrap.is_ignition()))
        {
            let field = if is_only_keys { "sshAuthorizedKeys" } else { "cloudInit.user" };
            return Err(ConditionDetail::new(
                Reason::InvalidSpec,
                format_args!(
                    "{field} cannot be merged with bootstrap data that is not cloud-config; remove it"
                ),
            ));
        }
        Ok(Self { network: Network::default(), user_config, ssh_keys, bootstrap })
    }

    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.bootstrap, &self.user_config, &self.network).hash(&mut hasher);
        hasher.finish()
    }

    pub fn render(&self, meta_data: MetaData, macs: &[Mac]) -> Documents {
        let Self { bootstrap, user_config, ssh_keys, network } = self;
        let macs = macs.iter().map(Mac::to_string).collect();
        let meta_data = MetaData { addresses: network.static_addresses().collect(), ..meta_data };
        Seed { bootstrap, user_config, ssh_keys, meta_data, network, macs }.render()
    }
}

/// Without the addresses, and what only a cluster's machine has.
pub fn meta_data(claim: &Claim) -> MetaData<'_> {
    MetaData {
        instance_id: claim.uuid.to_string(),
        hostname: &claim.owner.name,
        provider_id: provider_id(claim.uuid),
        proxmox_node: claim.node.as_str(),
        zone: None,
        addresses: Vec::new(),
        kubernetes_version: None,
        control_plane_endpoint: None,
    }
}

/// The bootstrap data under `key` in the Secret `name`.
pub async fn read_bootstrap(
    context: &Context,
    namespace: &str,
    name: &str,
    key: &str,
) -> Result<Bootstrap, ConditionDetail> {
    let secret = Api::<Secret>::namespaced(context.client.clone(), namespace).get_opt(name).await?;
    let value =
        secret.and_then(|secret| secret.data?.remove(key)).filter(|value| !value.0.is_empty());
    let Some(value) = value else {
        let message = format!("waiting for Secret {name} to have a key `{key}`");
        return Err(ConditionDetail::new(Reason::WaitingForBootstrapData, message));
    };
    if value.0.len() > Bootstrap::SIZE_LIMIT {
        let problem = format!(
            "it is over {} KiB; fetch large files at boot instead",
            Bootstrap::SIZE_LIMIT >> 10
        );
        return Err(ConditionDetail::invalid(
            &format!("the bootstrap data in Secret {name}"),
            problem,
        ));
    }
    Ok(Bootstrap::new(value.0))
}
