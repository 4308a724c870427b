//! The objects that a ProxmoxMachine depends on.

use std::sync::Arc;

use capve_api::{
    ProxmoxCluster, ProxmoxMachine,
    capi::{ApiEndpoint, Cluster, Machine},
    cluster::ZoneSource,
    conditions::{ConditionType, Reason},
};
use capve_controller::{Conditions, Context};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;

/// The objects that a machine depends on, as far as they exist.
pub struct RelatedObjects {
    pub machine: Option<Arc<Machine>>,
    pub cluster: Option<Arc<Cluster>>,
    /// The failure domain that the machine is to be in.
    pub failure_domain: Option<String>,
    proxmox_cluster: Option<Arc<ProxmoxCluster>>,
    is_done_without_node: bool,
}

impl RelatedObjects {
    pub fn of(context: &Context, object: &ProxmoxMachine) -> Self {
        let cluster = context.cluster_of(object);
        let bootstrapped = (object.status.as_ref())
            .and_then(|status| Conditions::find(&status.conditions, ConditionType::Bootstrapped));
        Self {
            is_done_without_node: object.spec.expect_node == Some(false)
                && bootstrapped.is_some_and(|condition| condition.status == "True"),
            machine: context.owner(object),
            failure_domain: context.failure_domain(object),
            proxmox_cluster: cluster
                .as_ref()
                .and_then(|cluster| context.infrastructure_of(cluster)),
            cluster,
        }
    }

    /// The machine's ProxmoxCluster. Without its Cluster a machine may be paused for all we know,
    /// so nothing is done, deletion included.
    pub fn proxmox_cluster(&self) -> Result<&ProxmoxCluster, ConditionDetail> {
        self.proxmox_cluster.as_deref().ok_or_else(|| {
            let missing = if self.cluster.is_some() {
                "Cluster's ProxmoxCluster"
            } else {
                "machine's Cluster"
            };
            ConditionDetail::new(
                Reason::WaitingForClusterInfrastructure,
                format_args!("waiting for the {missing} to exist"),
            )
        })
    }

    /// Whether the guest has become a Node, or has finished its bootstrap if it is not to be one.
    pub fn has_joined(&self) -> bool {
        let status = self.machine.as_ref().and_then(|machine| machine.status.as_ref());
        self.is_done_without_node || status.is_some_and(|status| status.node_ref.is_some())
    }

    /// The zone of the machine's Node, unless that is its host.
    pub fn zone(&self) -> Option<&str> {
        let labels = self.proxmox_cluster.as_ref()?.spec.node_metadata.as_ref();
        let is_host = labels.is_some_and(|labels| labels.zone == Some(ZoneSource::Host));
        self.failure_domain.as_deref().filter(|_| !is_host)
    }

    pub fn control_plane_endpoint(&self) -> Option<&ApiEndpoint> {
        self.cluster
            .as_ref()?
            .spec
            .control_plane_endpoint
            .as_ref()
            .filter(|endpoint| !endpoint.host.is_empty())
    }

    /// The Machine, once its cluster's infrastructure is there.
    pub fn machine_to_make(&self) -> Result<&Machine, ConditionDetail> {
        let machine = (self.machine.as_ref()).ok_or_else(|| {
            ConditionDetail::new(
                Reason::WaitingForOwner,
                "waiting for a Machine whose infrastructureRef names this object",
            )
        })?;
        let status = self.cluster.as_ref().and_then(|cluster| cluster.status.as_ref());
        if self.proxmox_cluster()?.is_deleting()
            || !status.is_some_and(|status| status.initialization.infrastructure_provisioned)
        {
            let message = "waiting for the ProxmoxCluster to be provisioned; see its conditions";
            return Err(ConditionDetail::new(Reason::WaitingForClusterInfrastructure, message));
        }
        Ok(machine)
    }

    /// The name of the Secret with the bootstrap data, once everything that comes before a VM is there.
    pub fn bootstrap_secret(&self) -> Result<&str, ConditionDetail> {
        self.machine_to_make()?.spec.bootstrap.data_secret_name.as_deref().ok_or_else(|| {
            ConditionDetail::new(
                Reason::WaitingForBootstrapData,
                "waiting for the Machine's bootstrap data",
            )
        })
    }
}
