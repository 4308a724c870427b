//! The seeds of systems that have no cloud-init.

use std::{collections::BTreeMap, net::IpAddr};

use base64::prelude::*;
use capve_e2e::modelled::Seed;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{check_ignition, cloud_init::every_network_field, validators};
use crate::support::{
    assert_contains,
    fixture::{Fixture, condition},
    gzip,
};

/// What an Ignition `source` holds.
pub fn content(reference: &Value) -> String {
    let (kind, data) = reference["source"].as_str().unwrap().split_once(',').unwrap();
    let bytes = match kind.ends_with(";base64") {
        true => BASE64_STANDARD.decode(data).unwrap(),
        false => percent_encoding::percent_decode_str(data).collect(),
    };
    String::from_utf8(bytes).unwrap()
}

/// The files of an Ignition config, by path.
pub fn files(config: &Value) -> BTreeMap<String, String> {
    let files = config["storage"]["files"].as_array().unwrap().iter();
    files
        .map(|file| (file["path"].as_str().unwrap().to_owned(), content(&file["contents"])))
        .collect()
}

pub fn document(iso: &[u8], name: &str) -> Value {
    serde_saphyr::from_slice(&Seed::extract(iso, name).unwrap()).unwrap()
}

#[tokio::test]
async fn ignition_gets_its_config_untouched_inside_one_with_the_host_name_network_and_provider_id()
{
    let Some(validators) = validators() else { return };
    let fixture = Fixture::new("ignition").await;
    fixture.create_cluster().await;
    for (name, version, include) in [("two", "2.3.0", "append"), ("three", "3.2.0", "merge")] {
        fixture.kubectl("delete machines --all --timeout 10m").await;
        let bootstrap = format!("{{ \"ignition\": {{\"version\": \"{version}\"}} }}\n");
        let mut spec = every_network_field();
        spec["sshAuthorizedKeys"] = json!(["ssh-ed25519 AAAA"]);
        fixture.boot(name, spec, gzip(&bootstrap)).await;
        let (machine, iso) = (fixture.until_running(name).await, fixture.seed_of(name));
        let config: Value =
            serde_json::from_slice(&Seed::extract(&iso, "user-data").unwrap()).unwrap();
        check_ignition(&validators, &config).unwrap();
        assert_eq!(
            config["passwd"]["users"],
            json!([{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAA"]}])
        );
        assert_eq!(content(&config["ignition"]["config"][include][0]), bootstrap);

        let (files, provider_id) =
            (files(&config), machine["spec"]["providerID"].as_str().unwrap());
        assert_eq!(files["/etc/hostname"], format!("{name}\n"));
        assert_contains(
            &files["/etc/capve/meta-data.env"],
            &format!("provider_id={provider_id}\n"),
        );
        assert_eq!(
            files["/etc/proxmox-env"].replace("COREOS_CUSTOM_", "").replace('\n', " "),
            format!(
                "HOSTNAME={name} INSTANCE_ID={} PROVIDER_ID={provider_id} PRIVATE_IPV4=192.0.2.5/24 PRIVATE_IPV6=2001:db8::5/64 ",
                &provider_id["proxmox://".len()..]
            )
        );
        let vms = fixture.proxmox.simulator.vms();
        let nic = &vms.iter().find(|vm| vm.config["name"] == name).unwrap().config["net1"];
        let unit = &files["/etc/systemd/network/15-capve-eth1.network"];
        for line in
            [&format!("MACAddress={}", &nic["virtio=".len()..][..17]), "Address=2001:db8::5/64"]
        {
            assert_contains(unit, line);
        }

        // Afterburn needs all four files, a string for the instance ID, and version 1.
        assert!(document(&iso, "meta-data")["instance-id"].is_string());
        assert_eq!(document(&iso, "network-config"), json!({"version": 1, "config": []}));
        assert_eq!(Seed::extract(&iso, "vendor-data").unwrap(), b"");
    }
}

/// The types that Talos's NoCloud platform reads. It ignores other keys, and fails on another type.
#[derive(Deserialize)]
struct TalosNetwork {
    version: u8,
    ethernets: BTreeMap<String, TalosEthernet>,
}

#[derive(Deserialize)]
struct TalosEthernet {
    r#match: BTreeMap<String, String>,
    #[serde(default)]
    dhcp4: bool,
    #[serde(default)]
    addresses: Vec<IpNet>,
    mtu: Option<u32>,
    #[serde(default)]
    routes: Vec<TalosRoute>,
}

#[derive(Deserialize)]
struct TalosRoute {
    to: IpNet,
    via: IpAddr,
    metric: Option<u32>,
}

#[tokio::test]
async fn talos_gets_its_config_alone_with_the_keys_that_it_reads_and_needs_no_agent() {
    const CONFIG: &str = "version: v1alpha1\nmachine:\n  type: worker\n";
    let fixture = Fixture::new("talos").await;
    fixture.create_cluster().await;
    fixture.boot("a", every_network_field(), CONFIG).await;
    let (machine, iso) = (fixture.until_running("a").await, fixture.seed_of("a"));
    assert_eq!(machine["status"]["initialization"]["provisioned"], true);
    assert_eq!(condition(&machine, "AddressesKnown")["reason"], "WaitingForGuestAgent");
    assert_eq!(Seed::extract(&iso, "user-data").unwrap(), CONFIG.as_bytes());
    let meta_data = document(&iso, "meta-data");
    assert_eq!(
        [&meta_data["hostname"], &meta_data["provider-id"]],
        [&json!("a"), &machine["spec"]["providerID"]]
    );

    let network: TalosNetwork = serde_json::from_value(document(&iso, "network-config")).unwrap();
    let [first, second, third] = ["eth0", "eth1", "eth2"].map(|name| &network.ethernets[name]);
    assert!(network.version == 2 && first.dhcp4 && second.mtu == Some(1400));
    assert_eq!(first.r#match["macaddress"], first.r#match["macaddress"].to_lowercase());
    let routes =
        second.routes.iter().map(|TalosRoute { to, via, metric }| format!("{to} {via} {metric:?}"));
    assert_eq!(
        Vec::from_iter(routes),
        ["::/0 2001:db8::1 Some(300)", "2001:db8:1::/48 2001:db8::2 Some(7)"]
    );
    assert_eq!((third.addresses.len(), third.routes.len()), (1, 0));
}
