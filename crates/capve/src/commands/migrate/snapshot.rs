//! Reads all of the management cluster that a migration depends on.

use std::collections::BTreeSet;

use capve_api::keys;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::api::{self, all, every, get};
use crate::{
    commands::{
        capmox::credentials::{FINALIZER, MANAGER_SECRET},
        manifest::objects::{items, kind, name, namespace},
    },
    provider_conflict::CONFLICTING_NAMES,
};

pub const GROUP: &str = "infrastructure.cluster.x-k8s.io";
pub const INVENTORY: &str = "clusterctl.cluster.x-k8s.io/v1alpha3";
pub const PROVIDER_LABEL: &str = "cluster.x-k8s.io/provider";
const CLUSTER_API: &str = "cluster.x-k8s.io/v1beta2";
const RBAC: &str = "rbac.authorization.k8s.io/v1";
const SHARED_KINDS: [&str; 4] =
    ["proxmoxclusters", "proxmoxclustertemplates", "proxmoxmachines", "proxmoxmachinetemplates"];
const RELATED_KINDS: [(&str, &str); 7] = [
    (CLUSTER_API, "ClusterClass"),
    (CLUSTER_API, "Cluster"),
    (CLUSTER_API, "MachineDeployment"),
    (CLUSTER_API, "Machine"),
    ("ipam.cluster.x-k8s.io/v1beta2", "IPAddressClaim"),
    ("ipam.cluster.x-k8s.io/v1alpha2", "InClusterIPPool"),
    ("ipam.cluster.x-k8s.io/v1alpha2", "GlobalInClusterIPPool"),
];
/// The kinds of a provider's components, besides its CRDs, webhooks and Deployment.
const COMPONENT_KINDS: [(&str, &str); 10] = [
    ("v1", "Service"),
    ("v1", "ServiceAccount"),
    ("v1", "ConfigMap"),
    ("v1", "Secret"),
    (RBAC, "Role"),
    (RBAC, "RoleBinding"),
    (RBAC, "ClusterRole"),
    (RBAC, "ClusterRoleBinding"),
    ("cert-manager.io/v1", "Certificate"),
    ("cert-manager.io/v1", "Issuer"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Capmox,
    Cappx,
}

impl Source {
    pub fn name(self) -> &'static str {
        if self == Self::Capmox { "CAPMOX" } else { "CAPPX" }
    }
}

pub struct Snapshot {
    /// The old provider, or `None` if there is none.
    pub source: Option<Source>,
    pub has_current_cluster_api: bool,
    /// The old provider's CRDs.
    pub definitions: Vec<Value>,
    /// The objects of those, in the version that is stored, and all that belongs with them.
    pub objects: Vec<Value>,
    pub provider: OldProvider,
    /// The Deployments of Cluster API and of the control plane providers.
    pub cluster_api: Vec<Value>,
}

pub struct OldProvider {
    /// Its entries in clusterctl's inventory.
    pub entries: Vec<Value>,
    pub deployments: Vec<Value>,
    pub webhooks: Vec<Value>,
    pub other_components: Vec<Value>,
}

/// What stands for all objects of a CRD, in the version that it stores.
pub fn stored_kind(definition: &Value) -> Value {
    let stored = items(&definition["spec"]["versions"]).find(|version| version["storage"] == true);
    let version = stored.and_then(|version| version["name"].as_str()).unwrap_or_default();
    json!({"apiVersion": format!("{GROUP}/{version}"), "kind": definition["spec"]["names"]["kind"]})
}

fn provider_of(object: &Value) -> &str {
    object["metadata"]["labels"][PROVIDER_LABEL].as_str().unwrap_or_default()
}

pub async fn cluster_id(client: &Client) -> kube::Result<String> {
    let system = api::api(client, &every("v1", "Namespace")).get("kube-system").await?;
    Ok(system.uid().unwrap_or_default())
}

impl Snapshot {
    pub async fn read(client: &Client) -> kube::Result<Self> {
        let mut definitions = Vec::new();
        for plural in SHARED_KINDS {
            let mut like = every("apiextensions.k8s.io/v1", "CustomResourceDefinition");
            like["metadata"]["name"] = json!(format!("{plural}.{GROUP}"));
            definitions.extend(get(client, &like).await?);
        }
        let mut objects = Vec::new();
        for definition in &definitions {
            objects
                .extend(api::list(client, &stored_kind(definition), "").await?.unwrap_or_default());
        }
        for (api_version, kind) in RELATED_KINDS {
            objects.extend(all(client, api_version, kind).await?);
        }
        objects.extend(control_planes(client, &objects).await?);
        objects.extend(credentials(client, &objects).await?);

        let deployments =
            api::list(client, &every("apps/v1", "Deployment"), PROVIDER_LABEL).await?;
        let deployments = deployments.unwrap_or_default();
        let provider = OldProvider::read(client, &deployments).await?;
        let is_cluster_api = |it: &Value| {
            provider_of(it) == "cluster-api" || provider_of(it).starts_with("control-plane-")
        };
        let has_our_version =
            |it: &Value| stored_kind(it)["apiVersion"] == format!("{GROUP}/v1beta1");
        let has_our_contract = |it: &Value| !it["metadata"]["labels"][CLUSTER_API].is_null();
        let is_ours = definitions.iter().all(has_our_contract)
            && provider.entries.is_empty()
            && provider.deployments.is_empty();
        let source = match definitions.iter().all(has_our_version) {
            false => Some(Source::Capmox),
            true if is_ours => None,
            true => Some(Source::Cappx),
        };
        Ok(Self {
            source,
            has_current_cluster_api: api::list(client, &every(CLUSTER_API, "Cluster"), "")
                .await?
                .is_some(),
            definitions,
            objects,
            provider,
            cluster_api: deployments.into_iter().filter(is_cluster_api).collect(),
        })
    }

    pub fn of_kind(&self, wanted: &str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |object| kind(object) == wanted)
    }

    /// The Clusters that run on Proxmox.
    pub fn clusters(&self) -> impl Iterator<Item = &Value> {
        self.of_kind("Cluster")
            .filter(|it| it["spec"]["infrastructureRef"]["kind"] == "ProxmoxCluster")
    }

    /// Every object, for a copy that people can read.
    pub fn everything(&self) -> Vec<Value> {
        let OldProvider { entries, deployments, webhooks, other_components } = &self.provider;
        [&self.definitions, &self.objects, entries, deployments, webhooks, other_components]
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }
}

/// Whether `object` is labelled as part of `cluster`.
pub fn is_member(object: &Value, cluster: &Value) -> bool {
    namespace(object) == namespace(cluster)
        && object["metadata"]["labels"][keys::capi::CLUSTER_NAME] == name(cluster)
}

/// The objects of each kind of control plane that a Cluster has. Some name their machine template
/// with its version.
async fn control_planes(client: &Client, objects: &[Value]) -> kube::Result<Vec<Value>> {
    let references = objects.iter().map(|object| &object["spec"]["controlPlaneRef"]);
    let kinds = references.filter_map(|it| Some((it["apiGroup"].as_str()?, it["kind"].as_str()?)));
    let mut found = Vec::new();
    for (group, kind) in BTreeSet::from_iter(kinds) {
        if let Some((resource, _)) =
            kube::discovery::group(client, group).await?.recommended_kind(kind)
        {
            found.extend(all(client, &resource.api_version, kind).await?);
        }
    }
    Ok(found)
}

/// The Secrets that the ProxmoxClusters among `objects` name or hold, and that of CAPMOX's manager.
async fn credentials(client: &Client, objects: &[Value]) -> kube::Result<Vec<Value>> {
    let mut wanted = BTreeSet::new();
    for cluster in objects.iter().filter(|object| kind(object) == "ProxmoxCluster") {
        wanted.extend(secret_of(cluster));
    }
    for secret in
        api::api(client, &every("v1", "Secret")).list_metadata(&Default::default()).await?
    {
        if secret.name_any() == MANAGER_SECRET
            || secret.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
            || secret.owner_references().iter().any(|owner| owner.kind.starts_with("Proxmox"))
        {
            wanted.insert((secret.namespace().unwrap_or_default(), secret.name_any()));
        }
    }
    let mut secrets = Vec::new();
    for (namespace, name) in wanted {
        let like = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name}});
        secrets.extend(get(client, &like).await?);
    }
    Ok(secrets)
}

/// The namespace and name of the Secret that a ProxmoxCluster names, whichever provider's it is.
pub fn secret_of(cluster: &Value) -> Option<(String, String)> {
    let reference =
        cluster["spec"].get("credentialsRef").unwrap_or(&cluster["spec"]["serverRef"]["secretRef"]);
    let other = reference["namespace"].as_str().filter(|namespace| !namespace.is_empty());
    Some((other.unwrap_or(namespace(cluster)).to_owned(), reference["name"].as_str()?.to_owned()))
}

impl OldProvider {
    /// `deployments` are those of all providers.
    async fn read(client: &Client, deployments: &[Value]) -> kube::Result<Self> {
        // CAPVE may be installed under a name such as `my-proxmox`.
        let is_capve = |label: &str| {
            deployments.iter().any(|it| provider_of(it) == label && name(it).starts_with("capve-"))
        };
        let is_old = |object: &Value| {
            let label = provider_of(object);
            label.starts_with("infrastructure-")
                && CONFLICTING_NAMES.iter().any(|it| label.contains(it))
                && !is_capve(label)
        };
        let mut entries = all(client, INVENTORY, "Provider").await?;
        entries.retain(is_old);
        let deployments = Vec::from_iter(deployments.iter().filter(|it| is_old(it)).cloned());

        let mut webhooks = Vec::new();
        for kind in ["ValidatingWebhookConfiguration", "MutatingWebhookConfiguration"] {
            webhooks.extend(all(client, "admissionregistration.k8s.io/v1", kind).await?);
        }
        webhooks.retain(|configuration| {
            let rules =
                items(&configuration["webhooks"]).flat_map(|webhook| items(&webhook["rules"]));
            let resources = Vec::from_iter(rules.flat_map(|rule| items(&rule["resources"])));
            let is_shared = |resource: &&Value| SHARED_KINDS.iter().any(|kind| *resource == kind);
            is_old(configuration)
                || (name(configuration).starts_with("capmox-") && resources.iter().all(is_shared))
        });

        let homes = Vec::from_iter(entries.iter().chain(&deployments).map(namespace));
        let mut other_components = Vec::new();
        for (api_version, kind) in COMPONENT_KINDS {
            let labelled = api::list(client, &every(api_version, kind), PROVIDER_LABEL).await?;
            other_components.extend(labelled.into_iter().flatten().filter(|object| {
                is_old(object)
                    && (namespace(object).is_empty() || homes.contains(&namespace(object)))
            }));
        }
        Ok(Self { entries, deployments, webhooks, other_components })
    }
}
