//! Watches one workload cluster's Nodes, and patches those that differ from their machines.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    pin::pin,
};

use capve_api::{ProxmoxMachine, conditions::Reason};
use capve_controller::Context;
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Change, kubernetes};
use futures::{StreamExt, future::Either, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher::{self, Event, watcher},
};
use serde_json::json;

use super::{
    Job, SharedState,
    metadata::{Place, Seen, UNINITIALIZED},
};

const BATCH: usize = 1024;

pub struct Session {
    api: Api<Node>,
    /// The Nodes by name, with their versions.
    nodes: BTreeMap<String, (Seen, Option<String>)>,
    /// The place of each machine, by its name.
    places: HashMap<String, Place>,
    is_listed: bool,
    is_due: bool,
}

impl Session {
    /// Watches and patches the cluster's Nodes until the first failure.
    pub(super) async fn run(context: &Context, client: Client, job: &Job, board: &SharedState) {
        let mut session = Self {
            api: Api::all(client),
            nodes: BTreeMap::new(),
            places: HashMap::new(),
            is_listed: false,
            is_due: true,
        };
        let nodes = watcher(session.api.clone(), kubernetes::watch_config()).map(Either::Left);
        let machines = context.proxmox_machines.changes().map(Either::Right);
        let mut batches = pin!(stream::select(nodes, machines).ready_chunks(BATCH));
        while let Some(batch) = batches.next().await {
            for changed in batch {
                match changed {
                    Either::Left(Ok(event)) => session.take_node(event),
                    // Watches break now and then. If the cause lasts, the next watch reports it.
                    Either::Left(Err(_)) if session.is_listed => return,
                    Either::Left(Err(watcher::Error::InitialListFailed(error))) => {
                        return board.post(Err(judge(error)));
                    }
                    Either::Left(Err(_)) => return,
                    Either::Right(change) => session.take_machine(job, &change),
                }
            }
            if session.is_listed && std::mem::take(&mut session.is_due) {
                match session.align().await {
                    Ok(mismatch) => board.post(mismatch.map_or(Ok(()), Err)),
                    Err(error) => return board.post(Err(judge(error))),
                }
            }
        }
    }

    fn take_node(&mut self, event: Event<Node>) {
        match event {
            Event::Init => (self.nodes, self.is_listed) = (BTreeMap::new(), false),
            Event::InitDone => self.is_listed = true,
            Event::Delete(node) => self.is_due |= self.nodes.remove(&node.name_any()).is_some(),
            Event::InitApply(node) | Event::Apply(node) => {
                let name = node.name_any();
                let version = node.resource_version();
                let seen = Seen::from(node);
                let before = self.nodes.insert(name, (seen.clone(), version));
                self.is_due |= before.is_none_or(|(before, _)| before != seen);
            }
        }
    }

    fn take_machine(&mut self, job: &Job, Change { object, removed, .. }: &Change<ProxmoxMachine>) {
        if job.has(object) {
            let place = Place::of(object, job.zone).filter(|_| !removed);
            self.is_due |= self.places.get(&object.name_any()) != place.as_ref();
            match place {
                Some(place) => self.places.insert(object.name_any(), place),
                None => self.places.remove(&object.name_any()),
            };
        }
    }

    /// Patches each Node that differs from its machine. Returns any problem that no patch can fix.
    async fn align(&mut self) -> kube::Result<Option<ConditionDetail>> {
        let places: HashMap<_, _> = self.places.values().map(|place| (place.uuid, place)).collect();
        let mut ids: HashSet<_> =
            self.nodes.values().filter_map(|(it, _)| it.provider_id.clone()).collect();
        let params =
            PatchParams { field_manager: Some("capve".to_owned()), ..PatchParams::default() };
        let mut mismatch = None;
        let mut refusal = None;
        for (name, (seen, version)) in &mut self.nodes {
            let Some(place) = seen.uuid().and_then(|uuid| places.get(&uuid)) else { continue };
            match &seen.provider_id {
                // Cluster API matches no Node at all to an ID that two have.
                None if !ids.insert(place.provider_id.clone()) => continue,
                Some(id) if *id != place.provider_id => mismatch = Some(differs(name, id, place)),
                _ => {}
            }
            if seen.is_uninitialized {
                mismatch.get_or_insert_with(|| uninitialized(name));
            }
            let Some(mut patch) = seen.patch(place) else { continue };
            patch["metadata"]["resourceVersion"] = json!(version);
            match self.api.patch(name, &params, &Patch::Merge(patch)).await {
                Ok(node) => (*version, *seen) = (node.resource_version(), node.into()),
                // The event that says how it has changed is on its way.
                Err(error) if capve_runtime::is_outdated(&error) => {
                    self.is_due = true;
                }
                // It may be a policy's word on this Node alone.
                Err(error @ kube::Error::Api(_)) => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        refusal.map_or(Ok(mismatch), Err)
    }
}

fn differs(node: &str, id: &str, place: &Place) -> ConditionDetail {
    let message = format!(
        "Node {node} has the provider ID {id}, not {}; have its kubelet or cloud controller manager use that form, and delete the Machine",
        place.provider_id
    );
    ConditionDetail::new(Reason::ProviderIDMismatch, message)
}

fn uninitialized(node: &str) -> ConditionDetail {
    let message = format!(
        "Node {node} has the taint {UNINITIALIZED}, which keeps Pods off it; install a cloud controller manager, or start its kubelet without `--cloud-provider=external` (k3s: serverConfig.cloudProviderName: \"\")"
    );
    ConditionDetail::new(Reason::WaitingForCloudController, message)
}

/// Describes a failed request. The kubeconfig's author picks the server, so its text is left out.
fn judge(error: kube::Error) -> ConditionDetail {
    let problem = match error {
        kube::Error::Api(status) => format!("answers {}", status.code),
        _ => "does not answer".to_owned(),
    };
    let message = format!("the workload cluster's API {problem}; it is tried again");
    ConditionDetail::new(Reason::WaitingForWorkloadCluster, message)
}
