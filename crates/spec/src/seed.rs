//! What a seed is made from.

use std::hash::{DefaultHasher, Hash, Hasher};

use capve_cloudinit::{Bootstrap, CloudConfig, Documents, MetaData, Network, Seed, add_mounts};
use capve_proxmox::Mac;
use capve_vm::{Claim, provider_id};

use crate::{CommonSpec, SpecError, user_config::user_config};

/// All that goes into a seed, but for what the claim gives.
pub struct SeedInputs {
    pub bootstrap: Bootstrap,
    pub network: Network,
    user_config: CloudConfig,
    ssh_keys: Vec<String>,
}

impl SeedInputs {
    /// The inputs that `spec` gives with `bootstrap`. Their network is yet to be set.
    pub fn new(spec: &CommonSpec, bootstrap: Bootstrap) -> Result<Self, SpecError> {
        let spec = &spec.with_separate_ssh_keys()?;
        let mut user_config = user_config(spec);
        let is_only_keys = !spec.ssh_keys.is_empty() && spec.user_data.is_none();
        let can_merge = bootstrap.is_cloud_config() || (is_only_keys && bootstrap.is_ignition());
        if !user_config.is_empty() && !can_merge {
            let field = if is_only_keys { "sshAuthorizedKeys" } else { "cloudInit.user" };
            return Err(SpecError::NeedsCloudConfig(field));
        }
        let mounts = spec.mounts()?;
        if !mounts.is_empty() && !bootstrap.is_cloud_config() {
            return Err(SpecError::NeedsCloudConfig("a disk's mountPoint"));
        }
        let has_rules = spec.nics.iter().any(|nic| nic.routing_policy.iter().flatten().count() > 0);
        let reads_policy = bootstrap.is_cloud_config() || bootstrap.is_ignition();
        if !reads_policy && (has_rules || !spec.vrfs.is_empty()) {
            let problem =
                "only cloud-init and Ignition apply these; set them in the bootstrap data";
            return Err(SpecError::invalid("network.vrfs and routingPolicy", problem));
        }
        add_mounts(&mut user_config, &mounts);
        let ssh_keys = spec.ssh_keys.clone();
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

/// The meta-data that a claim gives. It lacks the addresses, and what only a cluster's machine has.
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
