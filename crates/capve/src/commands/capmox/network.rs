//! Converts a machine's network, in either of CAPMOX's versions.

use serde_json::{Value, json};

use super::{
    fields::{Fields, text},
    lookup::Objects,
    pools::{self, Family, Pool, Zone},
};
use crate::commands::manifest::objects::namespace;

/// One of CAPMOX's NICs.
struct Device {
    path: String,
    /// Its key in Proxmox, such as `net0`.
    key: String,
    /// The families for which it takes an address from the cluster's pools.
    defaults: Vec<Family>,
}

/// Our name for the NIC that CAPMOX calls `key`. It is the name that CAPMOX tells the guest.
pub fn nic_name(key: &str) -> String {
    key.strip_prefix("net").map_or(key.to_owned(), |number| format!("eth{number}"))
}

/// The machine's `networkDevices`, with the defaults of its ProxmoxCluster written out.
pub fn devices(fields: &mut Fields, cluster: &Value, objects: Objects) -> Value {
    let zone_name = fields.take("network/zone");
    let Some(zone) = Zone::find(cluster, &zone_name) else {
        fields
            .obstacle("network/zone", "the ProxmoxCluster has no such zone; name one that it has");
        fields.take("network");
        return Value::Null;
    };
    let devices = list_devices(fields);
    if devices.is_empty() {
        fields.obstacle("network", "CAPVE takes no NIC from the VM template; list the NICs");
    }
    let mut nics = Vec::new();
    for device in &devices {
        let path = |field: &str| format!("{}/{field}", device.path);
        let bridge = fields.take(&path("bridge"));
        if bridge.is_null() {
            fields.obstacle(&path("bridge"), "it is missing; name the NIC's bridge");
        }
        let servers = [
            &fields.take(&path("dnsServers")),
            zone.name_servers(),
            &cluster["spec"]["dnsServers"],
        ]
        .into_iter()
        .find(|list| !list.is_null())
        .cloned();
        let model = Some(fields.take(&path("model"))).filter(|model| !model.is_null());
        let mut nic = json!({
            "name": nic_name(&device.key),
            "bridge": bridge,
            "model": model.unwrap_or(json!("virtio")),
            "firewall": false,
            "mtu": fields.take(&path("mtu")),
            "tag": fields.take(&path("vlan")),
            "queues": fields.take(&path("queues")),
            "guestMTU": fields.take(&path("linkMtu")),
            "nameServers": servers,
            "routes": routes(fields, &device.path),
            "routingPolicy": rules(fields, &device.path),
        });
        let pools = pools_of(fields, device, &zone, namespace(cluster), objects);
        add_addresses(fields, &mut nic, &path("ipPoolRef"), pools, nics.is_empty());
        nics.push(nic);
    }
    nics.into()
}

/// The NICs in the order of their keys.
fn list_devices(fields: &mut Fields) -> Vec<Device> {
    let mut paths = Vec::from_iter(fields.has("network/default").then(|| "network/default".into()));
    paths.extend(fields.entries("network/additionalDevices"));
    paths.extend(fields.entries("network/networkDevices"));
    let mut devices = Vec::new();
    for path in paths {
        let key = fields.take(&format!("{path}/name")).as_str().unwrap_or("net0").to_owned();
        let mut defaults = Vec::new();
        for (family, flag) in [(Family::V4, "defaultIPv4"), (Family::V6, "defaultIPv6")] {
            if fields.take_flag(&format!("{path}/{flag}")) == Some(true) {
                defaults.push(family);
            }
        }
        devices.push(Device { path, key, defaults });
    }
    devices.sort_by_key(|device| (device.key.len(), device.key.clone()));
    // CAPMOX's webhook does this to each machine, and not to templates.
    for family in Family::BOTH {
        if devices.iter().all(|device| !device.defaults.contains(&family))
            && let Some(first) = devices.first_mut()
        {
            first.defaults.push(family);
        }
    }
    devices
}

fn pools_of(
    fields: &mut Fields,
    device: &Device,
    zone: &Zone,
    namespace: &str,
    objects: Objects,
) -> Vec<Pool> {
    let mut pools = Vec::new();
    for family in Family::BOTH {
        // In v1alpha1, a NIC's own pool takes the place of the cluster's.
        let own = fields.take(&format!("{}/{}PoolRef", device.path, family.field()));
        if !own.is_null() {
            pools
                .push(pools::find(objects, namespace, &own).unwrap_or(pools::assume(&own, family)));
        } else if device.defaults.contains(&family) {
            pools.extend(zone.pool(family));
        }
    }
    for path in fields.entries(&format!("{}/ipPoolRef", device.path)) {
        let reference = fields.take(&path);
        if let Some(pool) = pools::find(objects, namespace, &reference) {
            pools.push(pool);
            continue;
        }
        let name = text(&reference["name"]);
        let family = if name.contains("v6") { Family::V6 } else { Family::V4 };
        let guess = format!("is taken for {}, with no gateway metric", family.field());
        fields.note(
            &path,
            format_args!(
                "the pool {name} was not found, and {guess}; convert it together with this"
            ),
        );
        pools.push(pools::assume(&reference, family));
    }
    pools
}

fn add_addresses(
    fields: &mut Fields,
    nic: &mut Value,
    path: &str,
    pools: Vec<Pool>,
    is_first: bool,
) {
    let mut metrics = Vec::new();
    for Pool { reference, family, metric } in pools {
        if !nic[family.field()].is_null() {
            let name = text(&reference["name"]);
            fields.obstacle(
                path,
                format_args!(
                    "a NIC has one address of each family; give the pool {name} a NIC of its own, or leave this NIC only one of its pools"
                ),
            );
            continue;
        }
        nic[family.field()] = json!({"fromPool": reference});
        metrics.extend(Some(metric).filter(|metric| !metric.is_null()));
    }
    metrics.dedup();
    if metrics.len() > 1 {
        fields.note(path, "a NIC's default routes have one metric, so that of IPv4 is taken");
    }
    match metrics.first() {
        // A later NIC of ours would get a high one, and 1 is the lowest that can be stated.
        Some(metric) if *metric == 0 => nic["metric"] = json!((!is_first).then_some(1)),
        metric => nic["metric"] = json!(metric),
    }
    // Our first NIC would use DHCP.
    if is_first && nic["ipv4"].is_null() && nic["ipv6"].is_null() {
        nic["ipv4"] = json!({});
    }
}

/// The machine's `network.vrfs`.
pub fn vrfs(fields: &mut Fields) -> Value {
    let mut vrfs = Vec::new();
    for path in fields.entries("network/vrfs") {
        let entries = fields.entries(&format!("{path}/interfaces"));
        let nics = Vec::from_iter(entries.iter().map(|it| nic_name(&text(&fields.take(it)))));
        vrfs.push(json!({
            "name": fields.take(&format!("{path}/name")),
            "table": fields.take(&format!("{path}/table")),
            "interfaces": nics,
            "routes": routes(fields, &path),
            "routingPolicy": rules(fields, &path),
        }));
    }
    vrfs.into()
}

fn routes(fields: &mut Fields, owner: &str) -> Vec<Value> {
    let mut routes = Vec::new();
    for path in fields.entries(&format!("{owner}/routes")) {
        let [to, via] = ["to", "via"].map(|key| fields.take(&format!("{path}/{key}")));
        let family = family_of(fields, &path, [&to, &via]);
        routes.push(json!({
            "to": network(&to, family),
            "via": via,
            "metric": fields.take_nonzero(&format!("{path}/metric")),
            "table": fields.take_nonzero(&format!("{path}/table")),
        }));
    }
    routes
}

fn rules(fields: &mut Fields, owner: &str) -> Vec<Value> {
    let mut rules = Vec::new();
    for path in fields.entries(&format!("{owner}/routingPolicy")) {
        let [from, to] = ["from", "to"].map(|key| fields.take(&format!("{path}/{key}")));
        let family = family_of(fields, &path, [&from, &to]);
        rules.push(json!({
            "from": network(&from, family),
            "to": network(&to, family),
            "table": fields.take_nonzero(&format!("{path}/table")),
            "priority": fields.take_nonzero(&format!("{path}/priority")),
        }));
    }
    rules
}

/// The family of the route or rule at `path`, which has these addresses.
fn family_of(fields: &mut Fields, path: &str, addresses: [&Value; 2]) -> Family {
    let is_six = fields.take_flag(&format!("{path}/is6")) == Some(true);
    let has_six = addresses.iter().any(|address| Family::of(&text(address)) == Family::V6);
    if is_six || has_six { Family::V6 } else { Family::V4 }
}

/// `target` as a network with a prefix length.
fn network(target: &Value, family: Family) -> Value {
    let (everything, host_length) =
        if family == Family::V4 { ("0.0.0.0/0", 32) } else { ("::/0", 128) };
    match target.as_str() {
        Some("default" | "all") => json!(everything),
        Some(address) if address.parse::<std::net::IpAddr>().is_ok() => {
            json!(format!("{address}/{host_length}"))
        }
        _ => target.clone(),
    }
}
