//! What every reconcile works with.

use std::sync::Arc;

use capve_api::{
    ProxmoxCluster, ProxmoxClusterIdentity, ProxmoxInstanceType, ProxmoxMachine,
    ProxmoxMachineTemplate, ProxmoxNodeMaintenance, ProxmoxRebalance, ProxmoxVM,
    capi::{Cluster, Machine},
    ipam::{IPAddress, IPAddressClaim},
    keys,
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Cache, Fill, KindScope, Object, Retries, is_outdated};
use capve_scheduler::Footprint;
use capve_site::Sites;
use capve_spec::{
    ResolvedFailureDomain, SpecContext,
    fields::{given, owner_name},
};
use capve_vm::{NewVm, Owner};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        controller::Action,
        events::{Event, EventType, Recorder},
    },
};
use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::{
    builds::BuildFailures, migrations::Migrations, orphan_list::Orphans, violations::Violations,
    wake_ups::WakeUps,
};

/// The API server refuses an event whose note is longer.
const NOTE_LIMIT: usize = 1024;

/// Which objects a manager handles.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// The one namespace to watch, or `None` for all.
    pub namespace: Option<String>,
    /// The value that their `cluster.x-k8s.io/watch-filter` label must have.
    pub watch_filter: Option<String>,
    /// Tells these objects' base templates from those of any other manager.
    pub installation: String,
}

pub struct Context {
    pub client: Client,
    pub sites: Sites,
    pub clusters: Cache<Cluster>,
    pub machines: Cache<Machine>,
    pub proxmox_clusters: Cache<ProxmoxCluster>,
    pub proxmox_machines: Cache<ProxmoxMachine>,
    pub machine_templates: Cache<ProxmoxMachineTemplate>,
    pub vms: Cache<ProxmoxVM>,
    pub instance_types: Cache<ProxmoxInstanceType>,
    pub identities: Cache<ProxmoxClusterIdentity>,
    /// The namespaces, whose labels an identity may select.
    pub namespaces: Cache<Namespace>,
    pub node_maintenances: Cache<ProxmoxNodeMaintenance>,
    pub rebalances: Cache<ProxmoxRebalance>,
    pub address_claims: Cache<IPAddressClaim>,
    pub addresses: Cache<IPAddress>,
    /// The Secrets that we have labelled as credentials, and no others.
    pub secrets: Cache<Secret>,
    pub scope: Scope,
    pub orphans: Orphans,
    pub build_failures: BuildFailures,
    pub migrations: Migrations,
    pub violations: Violations,
    pub wake_ups: WakeUps,
    pub retries: Retries,
    recorder: Recorder,
}

impl Context {
    pub fn start(client: Client, scope: &Scope, sites: Sites) -> Self {
        let filter = scope
            .watch_filter
            .as_ref()
            .map(|value| format!("{}={value}", keys::capi::WATCH_FILTER));
        Self {
            clusters: scope.watch(&client, None),
            machines: scope.watch(&client, None),
            proxmox_clusters: scope.watch(&client, filter.as_deref()),
            proxmox_machines: scope.watch(&client, filter.as_deref()),
            instance_types: scope.watch(&client, None),
            machine_templates: scope.watch(&client, filter.as_deref()),
            vms: scope.watch(&client, filter.as_deref()),
            identities: scope.watch(&client, filter.as_deref()),
            namespaces: scope.watch(&client, None),
            node_maintenances: scope.watch(&client, filter.as_deref()),
            rebalances: scope.watch(&client, filter.as_deref()),
            build_failures: BuildFailures::default(),
            migrations: Migrations::default(),
            violations: Violations::default(),
            wake_ups: WakeUps::default(),
            scope: scope.clone(),
            address_claims: scope.watch(&client, None),
            addresses: scope.watch(&client, None),
            secrets: scope.watch(&client, Some(keys::CREDENTIALS_LABEL)),
            orphans: Orphans::default(),
            retries: Retries::default(),
            recorder: Recorder::new(client.clone(), "capve".into()),
            sites,
            client,
        }
    }

    /// Ends when every cache has been filled, but for those of a Cluster API that is not installed.
    /// Before that, a missing object means nothing.
    pub async fn synced(&self) {
        futures::join!(
            self.proxmox_clusters.until(Fill::Whole),
            self.proxmox_machines.until(Fill::Whole),
            self.machine_templates.until(Fill::Whole),
            self.vms.until(Fill::Whole),
            self.instance_types.until(Fill::Whole),
            self.secrets.until(Fill::Whole),
            self.identities.until(Fill::Whole),
            self.namespaces.until(Fill::Whole),
            self.node_maintenances.until(Fill::Whole),
            self.rebalances.until(Fill::Whole),
            self.cluster_api_at(Fill::NotInstalled),
        );
    }

    /// Ends when Cluster API is installed, and the caches of its kinds have been filled.
    pub async fn cluster_api_synced(&self) {
        self.cluster_api_at(Fill::Whole).await;
    }

    async fn cluster_api_at(&self, least: Fill) {
        futures::join!(
            self.clusters.until(least),
            self.machines.until(least),
            self.address_claims.until(least),
            self.addresses.until(least),
        );
    }

    /// The namespace that the manager runs in, which has the Secrets of identities.
    pub fn own_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The installation that `cluster` was first seen by, so that it keeps its base templates through a move.
    pub fn installation<'a>(&'a self, cluster: &'a ProxmoxCluster) -> &'a str {
        let is_sound = |id: &&String| {
            (1..=16).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
        };
        cluster
            .annotations()
            .get(keys::INSTALLATION)
            .filter(is_sound)
            .unwrap_or(&self.scope.installation)
    }

    /// Whether the object `name` exists, and is not being deleted.
    pub fn has(&self, name: &Owner) -> bool {
        fn is_in<K: Object>(cache: &Cache<K>, name: &Owner) -> bool {
            name.kind == K::kind(&())
                && cache.get(&name.namespace, &name.name).is_some_and(|it| !it.is_deleting())
        }
        is_in(&self.proxmox_machines, name)
            || is_in(&self.machine_templates, name)
            || is_in(&self.vms, name)
    }

    pub fn instance_type(&self, machine: &ProxmoxMachine) -> Option<Arc<ProxmoxInstanceType>> {
        self.instance_types.get(machine.namespace_name(), machine.spec.instance_type.as_ref()?)
    }

    /// The Cluster that `machine` is labelled as part of.
    pub fn cluster_of(&self, machine: &ProxmoxMachine) -> Option<Arc<Cluster>> {
        self.clusters.get(machine.namespace_name(), machine.labels().get(keys::capi::CLUSTER_NAME)?)
    }

    pub fn infrastructure_of(&self, cluster: &Cluster) -> Option<Arc<ProxmoxCluster>> {
        let reference = cluster.spec.infrastructure_ref.as_ref();
        let ours = reference.filter(|reference| reference.kind == ProxmoxCluster::kind(&()))?;
        self.proxmox_clusters.get(cluster.namespace_name(), &ours.name)
    }

    /// The Machine that owns `machine`.
    pub fn owner(&self, machine: &ProxmoxMachine) -> Option<Arc<Machine>> {
        self.machines.get(machine.namespace_name(), owner_name::<Machine>(machine)?)
    }

    /// The failure domain that `machine` is to be in. Cluster API copies the machine's own over its Machine's.
    pub fn failure_domain(&self, machine: &ProxmoxMachine) -> Option<String> {
        let own = given(&machine.spec.failure_domain).map(String::from);
        own.or_else(|| given(&self.owner(machine)?.spec.failure_domain).map(String::from))
    }

    pub fn kubernetes_version(&self, machine: &ProxmoxMachine) -> Option<String> {
        self.owner(machine)?.spec.version.clone()
    }

    pub fn new_vm(
        &self,
        machine: &ProxmoxMachine,
        cluster: &ProxmoxCluster,
        domain: &ResolvedFailureDomain,
        seed_digest: u64,
    ) -> Result<NewVm, ConditionDetail> {
        let instance_type = self.instance_type(machine);
        let version = self.kubernetes_version(machine);
        let spec_context = SpecContext {
            instance_type: instance_type.as_deref(),
            kubernetes_version: version.as_deref(),
            installation: self.installation(cluster),
            now: self.sites.now(),
            seed_digest,
        };
        Ok(capve_spec::machine::new_vm(machine, domain, spec_context)?)
    }

    pub fn footprint(&self, machine: &ProxmoxMachine) -> Footprint {
        let instance_type = self.instance_type(machine);
        let owner = self.owner(machine);
        let is_outdated = owner.and_then(|owner| Some(owner.status.as_ref()?.is_outdated));
        capve_spec::machine::footprint(
            machine,
            instance_type.as_deref(),
            is_outdated.unwrap_or(false),
        )
    }

    /// Runs `reconcile`, and counts and times it.
    pub async fn measure<K: Object>(
        &self,
        object: &K,
        reconcile: impl Future<Output = kube::Result<Action>>,
    ) -> kube::Result<Action> {
        let start = Instant::now();
        let kind = K::kind(&());
        let metrics = self.sites.metrics();
        let result = reconcile.await;
        if result.is_ok() {
            self.retries.reset(object);
        }
        let outcome = match &result {
            Ok(_) => "ok",
            Err(error) if is_outdated(error) => "conflict",
            Err(_) => "error",
        };
        metrics.reconciles.with([&kind, outcome]).inc();
        metrics.reconcile_time.observe([&kind], start.elapsed());
        result
    }

    /// Writes the status if it has changed, and then warns of the faults among `changed`.
    pub async fn report<S: PartialEq + Serialize>(
        &self,
        object: &impl Object,
        old: &Option<S>,
        new: &S,
        changed: Vec<ConditionDetail>,
    ) -> kube::Result<()> {
        if old.as_ref() != Some(new) {
            object.write_status(&self.client, old.as_ref(), new).await?;
        }
        for fault in changed.into_iter().filter(ConditionDetail::is_fault) {
            self.warn(object, &fault).await;
        }
        Ok(())
    }

    /// Logs something that happened to `object`, and publishes it as an event.
    pub async fn announce(&self, object: &impl Object, reason: &str, note: &str) {
        tracing::info!(reason, "{note}");
        self.publish(object, EventType::Normal, reason, note).await;
    }

    pub async fn warn<K: Object>(
        &self,
        object: &K,
        ConditionDetail { reason, message }: &ConditionDetail,
    ) {
        self.sites.metrics().errors.with([&K::kind(&()), &reason.to_string()]).inc();
        tracing::warn!(%reason, "{message}");
        self.publish(object, EventType::Warning, &reason.to_string(), message).await;
    }

    /// A lost event is not worth failing a reconcile for.
    async fn publish(&self, object: &impl Object, type_: EventType, reason: &str, note: &str) {
        // The recorder counts events of one action as repeats of the first, whatever their notes say.
        let action = format!("{reason}-{}", hex::encode(&Sha256::digest(note)[..4]));
        let note = Some(note[..note.floor_char_boundary(NOTE_LIMIT)].to_owned());
        let event = Event { type_, reason: reason.to_owned(), note, action, secondary: None };
        if let Err(error) = self.recorder.publish(&event, &object.object_ref(&())).await {
            tracing::debug!(%error, "cannot publish an event");
        }
    }
}

impl Scope {
    /// Ends a name that managers of different scopes must not share.
    pub fn suffix(&self) -> String {
        match [&self.namespace, &self.watch_filter].map(|part| part.as_deref().unwrap_or_default())
        {
            ["", ""] => String::new(),
            parts => format!("-{}", hex::encode(&Sha256::digest(parts.join("/"))[..4])),
        }
    }

    fn watch<K: Object>(&self, client: &Client, labels: Option<&str>) -> Cache<K> {
        let api = match &self.namespace {
            Some(namespace) => K::Scope::api(client.clone(), namespace),
            None => Api::all(client.clone()),
        };
        Cache::start(api, labels)
    }
}
