//! Applies a network-config, and describes the result as the guest agent would.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result};
use capve_simulator::LaunchNic;
use serde_json::{Value, json};

/// The first DHCP address, in the range that is set aside for benchmarks. Nothing dials it.
const FIRST_LEASE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 10);

/// The DHCP server.
#[derive(Default)]
pub struct Leases(AtomicU32);

pub fn configure(config: &Value, nics: &[LaunchNic], leases: &Leases) -> Result<Value> {
    let mut interfaces = vec![
        interface("lo", "00:00:00:00:00:00", &["127.0.0.1/8".into(), "::1/128".into()]),
        interface("cni0", "0a:58:0a:f4:00:01", &["10.244.0.1/24".into()]),
    ];
    for (name, settings) in
        config["ethernets"].as_object().context("network-config has no ethernets")?
    {
        let nic = nics.iter().find(|nic| settings["match"]["macaddress"] == nic.mac);
        let nic = nic.with_context(|| format!("no NIC has the MAC address of {name}"))?;
        let mut addresses: Vec<String> =
            serde_json::from_value(settings["addresses"].clone()).unwrap_or_default();
        if settings["dhcp4"] == true {
            let lease = Ipv4Addr::from_bits(
                FIRST_LEASE.to_bits() + leases.0.fetch_add(1, Ordering::Relaxed),
            );
            addresses.push(format!("{lease}/15"));
        }
        addresses.push("fe80::1/64".into());
        interfaces.push(interface(name, &nic.mac, &addresses));
    }
    Ok(interfaces.into())
}

fn interface(name: &str, mac: &str, addresses: &[String]) -> Value {
    let addresses = addresses.iter().filter_map(|address| address.split_once('/')).map(|(address, prefix)| {
        let family = if address.contains(':') { "ipv6" } else { "ipv4" };
        json!({"ip-address": address, "ip-address-type": family, "prefix": prefix.parse::<u8>().ok()})
    });
    json!({"name": name, "hardware-address": mac, "ip-addresses": addresses.collect::<Vec<_>>()})
}
