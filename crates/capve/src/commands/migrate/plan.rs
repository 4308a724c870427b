//! Puts the steps of a migration in order, each with the steps that take it back.

use kube::Client;
use serde_json::{Map, Value, json};

use super::{
    api, definitions,
    journal::Plan,
    snapshot::{INVENTORY, Snapshot, Source, cluster_id},
    step::Step,
};
use crate::commands::{
    capmox::{Converted, credentials::FINALIZER},
    manifest::objects::{items, kind, name},
};

/// Annotation on a Cluster while it is being migrated: the folder that has the plan.
pub const IN_PROGRESS: &str = "infrastructure.cluster.x-k8s.io/capve-migration";
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

/// All that a plan is made from.
pub struct Planner<'a> {
    pub client: &'a Client,
    pub snapshot: &'a Snapshot,
    pub source: Source,
    /// What becomes of each of the snapshot's objects.
    pub results: &'a [Converted],
    pub components: &'a [Value],
    pub folder: String,
}

impl Planner<'_> {
    pub async fn plan(&self) -> kube::Result<Plan> {
        let snapshot = self.snapshot;
        let mut plan = Plan {
            cluster_id: cluster_id(self.client).await?,
            source: self.source.name().to_owned(),
            ..Plan::default()
        };
        for cluster in snapshot.clusters() {
            let pause = json!({"metadata": {"annotations": {IN_PROGRESS: self.folder}}, "spec": {"paused": true}});
            plan.add(Step::patch(cluster, pause), [unpause(cluster)]);
        }
        definitions::check_unchanged(&mut plan, snapshot);
        self.stop_old_provider(&mut plan);

        let is_replacement = |new: &Value| {
            kind(new) == "CustomResourceDefinition"
                && snapshot.definitions.iter().any(|old| name(old) == name(new))
        };
        let (replacements, additions): (Vec<_>, Vec<_>) =
            self.components.iter().cloned().partition(is_replacement);
        match self.source {
            Source::Capmox => {
                for old in &snapshot.objects {
                    add_patch(&mut plan, old, &self.detached(old));
                }
                definitions::open_bridges(&mut plan, snapshot);
                self.convert_objects(&mut plan);
                definitions::close_bridges(&mut plan, snapshot, &replacements);
            }
            Source::Cappx => {
                definitions::replace(&mut plan, snapshot, &replacements);
                self.convert_objects(&mut plan);
            }
        }
        self.install(&mut plan, additions).await?;

        plan.point_of_no_return = plan.entries.len();
        for new in self.results.iter().flat_map(|it| [&it.object].into_iter().chain(&it.added)) {
            let detached = self.detached(new);
            if detached != *new {
                plan.add(Step::patch(new, difference(&detached, new)), []);
            }
        }
        for cluster in snapshot.clusters() {
            plan.add(unpause(cluster), []);
        }
        // A Secret in another namespace than its owner has been deleted, and only this has kept it.
        for secret in snapshot.of_kind("Secret") {
            let finalizers = Vec::from_iter(items(&secret["metadata"]["finalizers"]));
            if finalizers.iter().any(|it| *it == FINALIZER) {
                let others = Vec::from_iter(finalizers.into_iter().filter(|it| *it != FINALIZER));
                plan.add(Step::patch(secret, json!({"metadata": {"finalizers": others}})), []);
            }
        }
        for component in
            snapshot.provider.deployments.iter().chain(&snapshot.provider.other_components)
        {
            plan.add(Step::delete(component), []);
        }
        Ok(plan)
    }

    /// Each object that changes, in its old and its new form.
    fn changes(&self) -> impl Iterator<Item = (&Value, &Value)> {
        let pairs = self.snapshot.objects.iter().zip(self.results.iter().map(|it| &it.object));
        pairs.filter(|(old, new)| old != new)
    }

    /// `object` without its owners among CAPMOX's kinds, as it must be while there is a way back.
    ///
    /// If the garbage collector looks for an owner in a version that is not served just then, it
    /// remembers that owner as gone. It would delete an address claim that names it, even much later.
    fn detached(&self, object: &Value) -> Value {
        let owners = Vec::from_iter(items(&object["metadata"]["ownerReferences"]));
        let others =
            Vec::from_iter(owners.iter().filter(|owner| !kind(owner).starts_with("Proxmox")));
        let mut detached = object.clone();
        if self.source == Source::Capmox
            && others.len() < owners.len()
            && !kind(object).starts_with("Proxmox")
        {
            let others = (!others.is_empty()).then_some(others);
            json_patch::merge(&mut detached, &json!({"metadata": {"ownerReferences": others}}));
        }
        detached
    }

    fn stop_old_provider(&self, plan: &mut Plan) {
        let provider = &self.snapshot.provider;
        for deployment in &provider.deployments {
            let scale =
                |replicas: &Value| Step::patch(deployment, json!({"spec": {"replicas": replicas}}));
            plan.add(scale(&json!(0)), [scale(&deployment["spec"]["replicas"])]);
            plan.add(Step::AwaitStopped(deployment.clone()), []);
        }
        for object in provider.webhooks.iter().chain(&provider.entries) {
            plan.add(Step::delete(object), [Step::Write(object.clone())]);
        }
    }

    fn convert_objects(&self, plan: &mut Plan) {
        for (old, new) in self.changes().filter(|(old, _)| kind(old).starts_with("Proxmox")) {
            plan.add(definitions::rewrite(old, new), []);
        }
        for (old, new) in self.changes() {
            if !kind(old).starts_with("Proxmox")
                && !["ClusterClass", "Cluster"].contains(&kind(old))
            {
                add_patch(plan, &self.detached(old), &self.detached(new));
            }
        }
    }

    /// Installs `components`, and all that needs our CRDs. The manager comes last.
    async fn install(&self, plan: &mut Plan, components: Vec<Value>) -> kube::Result<()> {
        let (managers, mut others): (Vec<_>, Vec<_>) =
            components.into_iter().partition(|it| kind(it) == "Deployment");
        others.sort_by_key(|object| kind(object) != "Namespace");
        if api::list(self.client, &api::every(INVENTORY, "Provider"), "").await?.is_none() {
            others.retain(|object| kind(object) != "Provider");
        }
        for object in others.iter().chain(self.results.iter().flat_map(|it| &it.added)) {
            let object = &self.detached(object);
            match api::get(self.client, object).await? {
                Some(_) if kind(object) == "Namespace" => {}
                Some(present) => plan.add(Step::Write(object.clone()), [Step::Write(present)]),
                None => plan.add(Step::Write(object.clone()), [Step::delete(object)]),
            }
        }

        // Cluster API checks a Cluster's variables against its class, so the class goes first both ways.
        let topologies = Vec::from_iter(
            self.changes().filter(|(old, _)| ["ClusterClass", "Cluster"].contains(&kind(old))),
        );
        let mut undo = Vec::from_iter(
            topologies.iter().map(|(old, new)| Step::patch(old, difference(new, old))),
        );
        for (old, new) in topologies {
            plan.add(Step::patch(old, difference(old, new)), std::mem::take(&mut undo));
        }
        // Its controllers watch each kind in the version in which they first met it.
        for old in self.snapshot.cluster_api.iter().filter(|_| self.source == Source::Capmox) {
            let mut new = old.clone();
            new["spec"]["template"]["metadata"]["annotations"][RESTARTED_AT] =
                json!(jiff::Timestamp::now().to_string());
            add_patch(plan, old, &new);
        }
        for manager in managers {
            plan.add(
                Step::Write(manager.clone()),
                [Step::delete(&manager), Step::AwaitStopped(manager.clone())],
            );
            plan.add(Step::AwaitAvailable(api::reference(&manager)), []);
        }
        Ok(())
    }
}

/// The step that leaves `cluster` paused only if it was so before.
fn unpause(cluster: &Value) -> Step {
    let spec = json!({"paused": cluster["spec"]["paused"]});
    Step::patch(cluster, json!({"metadata": {"annotations": {IN_PROGRESS: null}}, "spec": spec}))
}

fn add_patch(plan: &mut Plan, old: &Value, new: &Value) {
    if old != new {
        plan.add(Step::patch(old, difference(old, new)), [Step::patch(old, difference(new, old))]);
    }
}

/// The merge patch that makes `to` of `from`. Unlike a JSON patch, it can be applied twice.
fn difference(from: &Value, to: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (from, to) else { return to.clone() };
    let changed = old.keys().chain(new.keys()).filter(|key| from[key] != to[key]);
    Value::Object(Map::from_iter(
        changed.map(|key| (key.clone(), difference(&from[key], &to[key]))),
    ))
}
