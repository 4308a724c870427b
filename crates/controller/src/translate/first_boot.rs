//! The parts of a spec that count only when its VM is made.

use capve_api::{ProxmoxMachine, ProxmoxVM, interface::Interface};
use capve_cloudinit::{Addressing, Bootstrap, Network, Nic};
use capve_vm::{DiskSize, FirstBoot, FirstBootField as Field, GuestNic, StaticAddress};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{disks, network, vm};
use crate::{ConditionDetail, Object, claim, fields::given};

/// `network` is the machine's, with its addresses from pools.
pub fn of_machine(machine: &ProxmoxMachine, network: &Network) -> FirstBoot {
    let devices = network::devices(&machine.spec);
    let nics = devices.iter().zip(&network.0);
    let nics = nics.map(|(device, nic)| guest_nic(machine.namespace_name(), device, nic));
    FirstBoot { nics: nics.collect(), ..FirstBoot::default() }
}

/// With no `user_data`, as when its Secret is gone, an edit to that goes unnoticed.
pub fn of_vm(
    object: &ProxmoxVM,
    user_data: Option<&Bootstrap>,
) -> Result<FirstBoot, ConditionDetail> {
    let (spec, machine) = (&object.spec, vm::as_machine(object));
    let mut first_boot = FirstBoot::default();
    if spec.adopt.is_some() {
        return Ok(first_boot);
    }
    let digest = |bytes: &[u8]| {
        let hash = Sha256::new().chain_update(claim::owner(object).to_string()).chain_update(bytes);
        format!("digest:{}", hex::encode(&hash.finalize()[..4]))
    };
    let mut fields = vec![
        (Field::Node, given(&spec.node).map(String::from)),
        (Field::VmId, spec.vm_id.map(|vmid| vmid.to_string())),
        (Field::Storage, given(&spec.storage).map(String::from)),
        (Field::Pool, given(&spec.pool).map(String::from)),
        (
            Field::PlacementNodes,
            spec.placement.iter().find_map(|it| Some(it.nodes.as_ref()?.join(","))),
        ),
    ];
    if let DiskSize::Extra(extra) = disks::disks(&machine.spec)?.size {
        fields.push((Field::ExtraRootSize, Some(format!("+{extra}"))));
    }
    if vm::has_seed(spec) {
        let network = network::network(&machine.spec, &Default::default())?;
        first_boot = of_machine(&machine, &network);
        for (nic, device) in first_boot.nics.iter_mut().zip(spec.network_devices.iter().flatten()) {
            nic.is_stated |= device.ipv4.is_some();
        }
        let keys = spec.ssh_authorized_keys.iter().flatten().map(|key| key.trim());
        let user = spec.cloud_init.as_ref().and_then(|it| it.user.as_ref());
        fields.extend([
            (Field::SshKeys, Some(digest(Vec::from_iter(keys).join("\n").as_bytes()))),
            (Field::User, Some(digest(json!(user).to_string().as_bytes()))),
            (Field::UserData, user_data.map(|data| digest(data.bytes()))),
        ]);
    }
    let stated = fields.into_iter().filter_map(|(field, value)| Some((field, value?)));
    first_boot.fields = stated.filter(|(_, value)| !value.is_empty()).collect();
    Ok(first_boot)
}

fn guest_nic(namespace: &str, device: &Interface, nic: &Nic) -> GuestNic {
    let (mut addresses, mut words) = (Vec::new(), Vec::new());
    for (addressing, source, dhcp) in
        [(nic.ipv4, &device.ipv4, "dhcp"), (nic.ipv6, &device.ipv6, "dhcp6")]
    {
        match addressing {
            Some(Addressing::Static { address, gateway }) => {
                let pool = source.as_ref().and_then(|source| source.from_pool.as_ref());
                let pool = pool.map(|pool| format!("{namespace}/{}/{}", pool.kind, pool.name));
                addresses.push(StaticAddress { ip: address.addr(), pool });
                words.push(address.to_string());
                words.extend(gateway.map(|gateway| format!("via {gateway}")));
            }
            Some(Addressing::Dhcp) => words.push(dhcp.to_owned()),
            Some(Addressing::Slaac) => words.push("auto".to_owned()),
            None => {}
        }
    }
    words.extend(device.metric.map(|metric| format!("metric {metric}")));
    for route in &nic.routes {
        words.push(format!("route {} via {}", route.to, route.via));
        words.extend(route.metric.map(|metric| format!("metric {metric}")));
    }
    words.extend(nic.name_servers.iter().map(|server| format!("dns {server}")));
    words.extend(nic.search_domains.iter().map(|domain| format!("search {domain}")));
    words.extend(nic.is_renamed.then(|| "renamed".to_owned()));
    let settings = words.join(" ");
    let is_stated = !["", "dhcp"].contains(&settings.as_str());
    GuestNic {
        name: nic.name.clone(),
        mac: None,
        addresses,
        dynamic: nic.is_dynamic(),
        settings,
        is_stated,
    }
}
