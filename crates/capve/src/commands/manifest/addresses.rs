//! Checks the address pools and cluster networks of a file. The in-cluster provider takes a gateway in
//! another network, and does not say when a pool is exhausted.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, bail, ensure};
use capve_api::ipam::PoolRef;
use capve_spec::CommonSpec;
use ipnet::IpNet;
use serde_json::Value;

use super::objects::{items, name};

const POOL_KINDS: [&str; 2] = ["InClusterIPPool", "GlobalInClusterIPPool"];

/// The file's pools, by kind and name.
pub struct Pools(BTreeMap<(String, String), Pool>);

struct Pool {
    ranges: Vec<Range>,
    size: u128,
    /// How many addresses the file's objects take.
    taken: u128,
}

impl Pools {
    /// Reads the pools, and checks them against each Cluster's own networks.
    pub fn read(objects: &[Value]) -> Result<Self> {
        let mut pools = BTreeMap::new();
        for object in objects {
            if let Some(kind) = POOL_KINDS.into_iter().find(|kind| object["kind"] == *kind) {
                let pool = read_pool(object).with_context(|| format!("{kind} {}", name(object)))?;
                pools.insert((kind.to_owned(), name(object).to_owned()), pool);
            }
        }
        let nodes = Vec::from_iter(pools.values().flat_map(|pool| pool.ranges.clone()));
        for cluster in objects.iter().filter(|object| object["kind"] == "Cluster") {
            check_cluster_network(&cluster["spec"]["clusterNetwork"], &nodes)
                .with_context(|| format!("Cluster {}", name(cluster)))?;
        }
        Ok(Self(pools))
    }

    pub fn take(&mut self, from: &PoolRef, count: u32) {
        if let Some(pool) = self.0.get_mut(&(from.kind.clone(), from.name.clone())) {
            pool.taken += u128::from(count);
        }
    }

    /// Counts the addresses of `replicas` VMs with `spec`.
    pub fn take_for(&mut self, spec: &CommonSpec, replicas: u32) {
        for request in spec.address_requests() {
            self.take(&request.pool, replicas);
        }
    }

    pub fn check_room(&self) -> Result<()> {
        for ((kind, name), Pool { size, taken, .. }) in &self.0 {
            // A pool of one is for an endpoint, which no rollout replaces.
            ensure!(
                size > taken || (*size, *taken) == (1, 1),
                "{kind} {name} has {size} addresses, but the file needs {taken} and a rollout one more; widen it"
            );
        }
        Ok(())
    }
}

/// The first and last address of an entry in a pool.
#[derive(Clone, Copy)]
struct Range(IpAddr, IpAddr);

impl Range {
    fn parse(text: &str) -> Option<Self> {
        if let Ok(network) = text.parse::<IpNet>() {
            return Some(Self(network.network(), network.broadcast()));
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last): (IpAddr, IpAddr) = (first.parse().ok()?, last.parse().ok()?);
        (first <= last && first.is_ipv4() == last.is_ipv4()).then_some(Self(first, last))
    }

    fn size(self) -> u128 {
        let number = |address| match address {
            IpAddr::V4(address) => u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits(),
        };
        (number(self.1) - number(self.0)).saturating_add(1)
    }

    fn overlaps(self, other: Self) -> bool {
        self.0 <= other.1 && other.0 <= self.1
    }
}

fn read_pool(pool: &Value) -> Result<Pool> {
    const FORM: &str = "give the first and the last address, as in 192.0.2.20-192.0.2.59";
    let spec = &pool["spec"];
    let mut ranges = Vec::new();
    for entry in items(&spec["addresses"]) {
        let range = entry.as_str().and_then(Range::parse);
        ranges.push(range.with_context(|| format!("{entry} is no range of addresses; {FORM}"))?);
    }
    // The default template names the pool for its range.
    ensure!(!name(pool).contains(['/', ':', ' ']), "that is no valid name; in IP_RANGE, {FORM}");
    let Some(first) = ranges.first() else { bail!("it has no addresses") };
    let prefix = spec["prefix"].as_u64().and_then(|prefix| u8::try_from(prefix).ok());
    let subnet = prefix.and_then(|prefix| IpNet::new(first.0, prefix).ok());
    let subnet = subnet.context("its prefix must be a length, such as 24")?.trunc();
    ensure!(
        ranges.iter().all(|range| subnet.contains(&range.0) && subnet.contains(&range.1)),
        "its addresses are not all in {subnet}; correct them, or the prefix"
    );
    let mut size = ranges.iter().fold(0, |sum: u128, range| sum.saturating_add(range.size()));
    if let Some(text) = spec["gateway"].as_str() {
        let gateway: IpAddr = text.parse().ok().with_context(|| {
            format!("its gateway {text:?} must be only an IP address, with no prefix length")
        })?;
        ensure!(
            gateway.is_ipv6() || subnet.contains(&gateway),
            "its gateway {gateway} is not in {subnet}; correct it, or the prefix"
        );
        size -= u128::from(ranges.iter().any(|range| range.overlaps(Range(gateway, gateway))));
    }
    Ok(Pool { ranges, size, taken: 0 })
}

fn check_cluster_network(network: &Value, nodes: &[Range]) -> Result<()> {
    let mut taken = nodes.to_vec();
    for (field, variable) in [("pods", "POD_CIDR"), ("services", "SERVICE_CIDR")] {
        for block in items(&network[field]["cidrBlocks"]) {
            let parsed = block.as_str().and_then(|text| text.parse::<IpNet>().ok());
            let parsed = parsed.with_context(|| {
                format!("clusterNetwork.{field}: {block} is no network such as 10.244.0.0/16")
            })?;
            let range = Range(parsed.network(), parsed.broadcast());
            ensure!(
                !taken.iter().any(|other| other.overlaps(range)),
                "clusterNetwork.{field}: {parsed} overlaps the addresses of the machines or the Pods; choose another, as with {variable}"
            );
            taken.push(range);
        }
    }
    Ok(())
}
