//! Tells a workload cluster's Nodes where they run.
//!
//! Each cluster has a task of its own, so that an API server that hangs holds up no reconcile.

mod kubeconfig;
mod metadata;
mod session;

use std::{sync::Arc, time::Duration};

use capve_api::{ProxmoxCluster, ProxmoxMachine, capi::Cluster, cluster::ZoneSource, keys};
use capve_controller::Context;
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_site::Wake;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};

use self::{metadata::Place, session::Session};

const PAUSE: Duration = Duration::from_secs(5);

/// The cluster whose Nodes a task labels, and the source of their zone label.
#[derive(Clone, PartialEq)]
struct Job {
    namespace: String,
    cluster: String,
    zone: ZoneSource,
}

/// The task's last outcome, and the callback that wakes the reconciler when it changes.
struct SharedState {
    outcome: Mutex<Option<Result<(), ConditionDetail>>>,
    wake: Wake,
}

/// The task that labels one cluster's Nodes. It ends when this is dropped.
pub struct Labeller {
    running: Option<(Job, JoinSet<()>)>,
    board: Arc<SharedState>,
}

pub fn is_wanted(object: &ProxmoxCluster) -> bool {
    object
        .spec
        .node_metadata
        .as_ref()
        .is_none_or(|address_request| address_request.enabled != Some(false))
}

impl Labeller {
    pub fn new(wake: Wake) -> Self {
        Self { running: None, board: SharedState { outcome: Mutex::default(), wake }.into() }
    }

    /// Starts, restarts or ends the task. With no `cluster`, there is nothing to do just now.
    pub fn follow(
        &mut self,
        context: &Arc<Context>,
        object: &ProxmoxCluster,
        cluster: Option<&Cluster>,
    ) {
        let zone =
            object.spec.node_metadata.as_ref().and_then(|address_request| address_request.zone);
        let job = cluster.filter(|it| is_wanted(object) && !it.is_deleting()).map(|cluster| Job {
            namespace: object.namespace_name().to_owned(),
            cluster: cluster.name_any(),
            zone: zone.unwrap_or(ZoneSource::FailureDomain),
        });
        if self.running.as_ref().map(|(running, _)| running) != job.as_ref() {
            *self = Self::new(self.board.wake.clone());
            self.running = job.map(|job| {
                let mut task = JoinSet::new();
                task.spawn(run(context.clone(), job.clone(), self.board.clone()));
                (job, task)
            });
        }
    }

    /// The result of labelling, or `None` until there is a machine that has run, and a kubeconfig.
    pub fn outcome(&self) -> Option<Result<(), ConditionDetail>> {
        self.board.outcome.lock().clone()
    }
}

impl SharedState {
    fn post(&self, outcome: Result<(), ConditionDetail>) {
        if self.outcome.lock().replace(outcome.clone()) != Some(outcome) {
            (self.wake)();
        }
    }
}

impl Job {
    fn has(&self, machine: &ProxmoxMachine) -> bool {
        machine.namespace_name() == self.namespace
            && machine.labels().get(keys::capi::CLUSTER_NAME) == Some(&self.cluster)
    }
}

/// Labels a cluster's Nodes. Each session rereads the kubeconfig, so a rotation needs no restart.
async fn run(context: Arc<Context>, job: Job, board: Arc<SharedState>) {
    loop {
        let machines = context.proxmox_machines.of_cluster(&job.namespace, &job.cluster);
        if machines.into_iter().any(|it| Place::of(&it, job.zone).is_some()) {
            match kubeconfig::client(&context, &job.namespace, &job.cluster).await {
                Ok(Some(client)) => Session::run(&context, client, &job, &board).await,
                Ok(None) => {}
                Err(detail) => board.post(Err(detail)),
            }
        }
        sleep(PAUSE).await;
    }
}
