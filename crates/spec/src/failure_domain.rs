//! A cluster's failure domains, each with the site fields that it inherits filled in.

use capve_api::{ProxmoxCluster, capi::Cluster, failure_domain::FailureDomain, site::SiteSpec};
use capve_proxmox::NodeName;
use capve_scheduler::NodeList;
use kube::ResourceExt;

use crate::{
    DomainNetwork, SpecError,
    fields::{given, overlay, owner_name},
};

/// Where a machine goes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResolvedFailureDomain {
    /// The domain's name, or `None` for the machines that are in no failure domain.
    pub name: Option<String>,
    pub site: SiteSpec,
    /// The domain's nodes, or `None` for every node of the site.
    pub nodes: Option<NodeList>,
    pub network: DomainNetwork,
    pub control_plane: bool,
}

impl ResolvedFailureDomain {
    /// The site and settings of the machines that are in no failure domain.
    pub fn outside(cluster: &ProxmoxCluster) -> Self {
        Self { site: with_defaults(cluster.spec.site.clone(), cluster), ..Self::default() }
    }

    /// The domain that `outside` gives, and then each that the spec lists.
    pub fn all(cluster: &ProxmoxCluster) -> Vec<Self> {
        let listed = listed(cluster).map(|spec| Self::new(cluster, spec));
        [Self::outside(cluster)].into_iter().chain(listed).collect()
    }

    /// A cluster that publishes no domains ignores the name.
    pub fn find(cluster: &ProxmoxCluster, name: Option<&str>) -> Result<Self, SpecError> {
        let name = name.filter(|_| Self::are_published(cluster));
        name.map_or_else(|| Ok(Self::outside(cluster)), |name| Self::named(cluster, name))
    }

    pub fn named(cluster: &ProxmoxCluster, name: &str) -> Result<Self, SpecError> {
        let found = match Self::are_per_node(cluster) {
            true => name.parse().ok().map(|node| Self::of_node(cluster, &node)),
            false => listed(cluster).find(|it| it.name == name).map(|it| Self::new(cluster, it)),
        };
        found.ok_or_else(|| SpecError::FailureDomainUnknown(name.to_owned()))
    }

    pub fn are_per_node(cluster: &ProxmoxCluster) -> bool {
        cluster.spec.failure_domain_per_node == Some(true)
    }

    pub fn are_published(cluster: &ProxmoxCluster) -> bool {
        Self::are_per_node(cluster) || listed(cluster).next().is_some()
    }

    /// Whether the cluster's machines may be on more than one Proxmox cluster.
    pub fn span_sites(cluster: &ProxmoxCluster) -> bool {
        listed(cluster).any(has_own_server)
    }

    /// The failure domain that has `node` of this one's site: this one itself, if it does.
    pub fn containing(&self, cluster: &ProxmoxCluster, node: &NodeName) -> Option<String> {
        if Self::are_per_node(cluster) {
            return Some(node.to_string());
        }
        let has_it = |other: &Self| {
            other.name.is_some()
                && other.site.server_ref.endpoint == self.site.server_ref.endpoint
                && other.site.identity_ref == self.site.identity_ref
                && other.nodes.as_ref().is_none_or(|list| list.nodes.contains(node))
        };
        if has_it(self) {
            return self.name.clone();
        }
        listed(cluster).map(|spec| Self::new(cluster, spec)).find(has_it)?.name
    }

    fn of_node(cluster: &ProxmoxCluster, node: &NodeName) -> Self {
        let mut spec = FailureDomain::default();
        spec.name = node.to_string();
        spec.nodes = Some(vec![node.to_string()]);
        Self::new(cluster, &spec)
    }

    fn new(cluster: &ProxmoxCluster, spec: &FailureDomain) -> Self {
        let general = &cluster.spec.site;
        let mut site = overlay(general.clone(), &spec.site);
        if has_own_server(spec) {
            site.server_ref = spec.site.server_ref.clone().unwrap_or_default();
            site.identity_ref = spec.site.identity_ref.clone();
            // The cluster's region names another Proxmox.
            site.region = spec.site.region.clone();
        }
        if let (Some(general), Some(own)) = (&general.scheduling, &spec.site.scheduling) {
            site.scheduling = Some(overlay(general.clone(), own));
        }
        let title = format!("the failure domain {}", spec.name);
        Self {
            name: Some(spec.name.clone()),
            site: with_defaults(site, cluster),
            nodes: spec.nodes.as_ref().map(|names| NodeList::new(title, names)),
            network: DomainNetwork {
                bridge: spec.bridge.clone(),
                vlan: spec.vlan,
                ipv4_pool: spec.ipv4_pool.clone(),
                ipv6_pool: spec.ipv6_pool.clone(),
                name_servers: spec.name_servers.clone(),
            },
            control_plane: spec.control_plane.unwrap_or(true),
        }
    }
}

fn listed(cluster: &ProxmoxCluster) -> impl Iterator<Item = &FailureDomain> {
    cluster.spec.failure_domains.iter().flatten()
}

fn has_own_server(domain: &FailureDomain) -> bool {
    domain.site.server_ref.is_some() || domain.site.identity_ref.is_some()
}

/// The snippet storage's default depends on the cluster's name.
fn with_defaults(mut site: SiteSpec, cluster: &ProxmoxCluster) -> SiteSpec {
    let name = owner_name::<Cluster>(cluster).map_or_else(|| cluster.name_any(), String::from);
    let storage = site.storage.get_or_insert_default();
    storage.name = Some(given(&storage.name).map_or(format!("local-dir-{name}"), String::from));
    site
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn site(tag: &str, number: u32, delivery: &str) -> Value {
        json!({
            "serverRef": {"endpoint": tag, "secretRef": {"name": tag}}, "region": tag, "pool": tag,
            "diskStorage": tag, "imageStorage": tag, "seedStorage": tag, "storage": {"name": tag},
            "bootstrapDelivery": delivery, "storageConcurrency": {"max": number},
            "scheduling": {
                "cpuOvercommit": number, "memoryOvercommit": number, "storageOvercommit": number,
                "reservedMemory": number, "vmIDRange": tag,
            },
        })
    }

    #[test]
    fn a_domain_inherits_each_site_field_that_it_does_not_set() {
        let (mut spec, mut own) = (site("a", 1, "ISO"), site("b", 2, "Snippets"));
        let parse = |fields: &Value| serde_json::from_value::<SiteSpec>(fields.clone()).unwrap();
        let schema = schemars::schema_for!(SiteSpec);
        for field in schema.get("properties").unwrap().as_object().unwrap().keys() {
            assert!(
                !own[field].is_null() || field == "identityRef",
                "this test does not know {field}"
            );
        }
        let expected = [parse(&spec), parse(&own), parse(&spec)];
        own["name"] = json!("own");
        spec["failureDomains"] = json!([own, {"name": "bare", "scheduling": {}}]);
        let cluster = ProxmoxCluster::new("c", serde_json::from_value(spec).unwrap());
        assert_eq!(
            Vec::from_iter(ResolvedFailureDomain::all(&cluster).into_iter().map(|it| it.site)),
            expected
        );
    }

    #[test]
    fn a_domains_own_way_to_proxmox_replaces_either_kind_of_the_clusters() {
        let ways = [
            json!({"serverRef": {"endpoint": "a", "secretRef": {"name": "a"}}}),
            json!({"identityRef": {"name": "b"}}),
        ];
        for (general, own) in [(&ways[0], &ways[1]), (&ways[1], &ways[0])] {
            let mut spec = general.clone();
            spec["failureDomains"] = json!([own]);
            spec["failureDomains"][0]["name"] = json!("own");
            let cluster = ProxmoxCluster::new("c", serde_json::from_value(spec).unwrap());
            let mut site = ResolvedFailureDomain::named(&cluster, "own").unwrap().site;
            site.storage = None;
            assert_eq!(json!(site), *own);
        }
    }
}
