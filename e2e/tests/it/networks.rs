//! Several NICs, and addresses from pools of the in-cluster IPAM provider.

use anyhow::ensure;
use capve_e2e::{eventually, modelled::Seed, proxmox::Proxmox};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left,
    fixture::{Fixture, WAIT_TIMEOUT},
    labs, pools, three_nodes, writes,
};

fn addresses(machine: &Value) -> Vec<&str> {
    let listed = machine["status"]["addresses"].as_array().unwrap()[1..].iter();
    listed.map(|entry| entry["address"].as_str().unwrap()).collect()
}

/// With modelled guests, and the SDN vnet `pods`.
async fn fixture(namespace: &'static str) -> Fixture {
    let (lab, _) = labs::shared().await;
    let proxmox = Proxmox::new(three_nodes(), lab.guests.clone()).unwrap();
    proxmox.simulator.add_vnet("overlay", "pods");
    proxmox.change_role(|setup| setup.bridges.push("overlay/pods".parse().unwrap())).unwrap();
    Fixture::on(&lab.shell, namespace, proxmox).await
}

impl Fixture {
    async fn set_pool(&self, spec: Value) {
        let mut pool = pools::pool("pool", spec);
        pool["metadata"]["namespace"] = json!(self.namespace);
        self.shell.apply(&[pool]).await.unwrap();
    }

    async fn until_leased(&self, expected: &[&str]) {
        let attempt = || async {
            let found = self
                .shell
                .list(&format!("ipaddresses.ipam.cluster.x-k8s.io -n {}", self.namespace))
                .await?;
            let mut found =
                Vec::from_iter(found.iter().filter_map(|is| is["spec"]["address"].as_str()));
            found.sort();
            ensure!(found == expected, "{found:?}");
            Ok(())
        };
        eventually("the pool's addresses", WAIT_TIMEOUT, attempt).await.unwrap();
    }
}

#[tokio::test]
async fn each_nic_gets_its_link_and_the_first_ones_address_leads_the_status() {
    let fixture = fixture("nics").await;
    fixture.create_cluster().await;
    let devices = |bridge| {
        json!({"networkDevices": [
            {"name": "lan", "tag": 20, "trunks": [30, 31], "excludedAddresses": ["203.0.113.0/24"]},
            {"name": "overlay", "bridge": bridge, "mtu": 1400, "ipv6": {"address": "2001:db8::5/64"}},
            {"name": "spare", "macAddr": "02:00:00:00:00:09", "model": "e1000"},
        ]})
    };
    fixture.create_machine("a", devices("none")).await;
    assert_contains(
        fixture.until_reason("pxm/a", "Ready", "BridgeUnavailable").await,
        "no bridge none",
    );
    fixture.patch("pxm/a", json!({"spec": devices("pods")})).await;
    fixture.until_reason("pxm/a", "AddressesKnown", "AsExpected").await;

    let config = &fixture.proxmox.simulator.vms()[0].config;
    for (key, parts) in [
        ("net0", "bridge=vmbr0 tag=20 trunks=30;31"),
        ("net1", "bridge=pods mtu=1400"),
        ("net2", "e1000=02:00:00:00:00:09"),
    ] {
        parts.split(' ').for_each(|part| assert_contains(&config[key], part));
    }
    let machine = fixture.get("pxm/a").await;
    assert!(
        matches!(addresses(&machine)[..], [lease, "2001:db8::5"] if lease.starts_with("198.18."))
    );
}

#[tokio::test]
async fn machines_wait_for_a_missing_or_exhausted_pool_and_give_their_addresses_back() {
    let fixture = fixture("pools").await;
    fixture.create_cluster().await;
    let device =
        json!({"name": "eth0", "bridge": "pods", "ipv4": {"fromPool": pools::reference("pool")}});
    let spec = json!({"networkDevices": [device]});
    fixture.create_machine("a", spec.clone()).await;
    assert_contains(
        fixture.until_reason("pxm/a", "Ready", "WaitingForAddress").await,
        "InClusterIPPool pool",
    );
    assert_eq!(writes(&fixture.proxmox), [""; 0]);

    fixture
        .set_pool(json!({"addresses": ["192.0.2.20"], "prefix": 24, "gateway": "192.0.2.1"}))
        .await;
    let machine = fixture.until_running("a").await;
    assert_eq!(addresses(&machine), ["192.0.2.20"]);
    let nic = Seed::read(&fixture.seed_of("a")).unwrap().network_config["ethernets"]["eth0"].take();
    assert_eq!(nic["addresses"], json!(["192.0.2.20/24"]));
    assert_eq!(nic["routes"], json!([{"to": "0.0.0.0/0", "via": "192.0.2.1"}]));
    let claim = fixture.get("ipaddressclaim/a-eth0-ipv4").await;
    let owner = &claim["metadata"]["ownerReferences"][0];
    assert_eq!(
        json!([
            claim["spec"]["clusterName"],
            owner["uid"],
            owner["controller"],
            owner["blockOwnerDeletion"]
        ]),
        json!(["c", machine["metadata"]["uid"], true, true])
    );

    // The second of these goes before it ever has a finalizer.
    for name in ["b", "never"] {
        fixture.create_machine(name, spec.clone()).await;
        fixture.until_reason(&format!("pxm/{name}"), "Ready", "WaitingForAddress").await;
    }
    fixture.delete("machine/never").await;
    fixture.until_gone("ipaddressclaim/never-eth0-ipv4").await;
    fixture.delete("machine/a").await;
    assert_eq!(addresses(&fixture.until_running("b").await), ["192.0.2.20"]);
    let sent = writes(&fixture.proxmox);
    let destroy =
        sent.iter().position(|write| write.starts_with("DELETE") && write.contains("/qemu/"));
    assert!(destroy.unwrap() < sent.iter().rposition(|write| write.ends_with("/upload")).unwrap());

    fixture.create_machine("d", spec).await;
    fixture.set_pool(json!({"addresses": ["192.0.2.20", "192.0.2.21"], "prefix": 24})).await;
    assert_eq!(addresses(&fixture.until_running("d").await), ["192.0.2.21"]);

    fixture.delete("cluster/c").await;
    fixture.until_gone("cluster/c").await;
    fixture.until_leased(&[]).await;
    assert_nothing_left(&fixture.proxmox);
}

#[tokio::test]
async fn two_clusters_with_only_a_pool_get_different_endpoints_which_are_freed_with_them() {
    let fixture = fixture("endpoints").await;
    let from_pool = json!({"controlPlaneEndpointFromPool": pools::reference("pool")});
    fixture.create_cluster_with(from_pool, json!({})).await;
    fixture.until_reason("pxc/c", "Ready", "WaitingForAddress").await;
    assert!(fixture.get("pxc/c").await["status"]["initialization"].is_null());

    let mut twins = [fixture.get("pxc/c").await, fixture.get("cluster/c").await].map(|object| {
        let [version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap());
        fixture.object(version, kind, "d", json!({"spec": object["spec"]}))
    });
    twins[0]["spec"]["controlPlaneEndpoint"] = json!({"port": 1});
    twins[1]["spec"]["infrastructureRef"]["name"] = json!("d");
    // Cluster API dials no endpoint before there is a control plane.
    fixture.set_pool(json!({"addresses": ["127.0.0.8", "127.0.0.9"], "prefix": 8})).await;
    let endpoint = async |cluster| {
        let found =
            fixture.until(cluster, |found| found["spec"]["controlPlaneEndpoint"].is_object());
        found.await["spec"]["controlPlaneEndpoint"].take()
    };
    assert_eq!(endpoint("cluster/c").await, json!({"host": "127.0.0.8", "port": 6443}));
    fixture.shell.apply(&twins).await.unwrap();
    assert_eq!(endpoint("cluster/d").await, json!({"host": "127.0.0.9", "port": 1}));

    fixture.delete("cluster/c").await;
    fixture.until_leased(&["127.0.0.9"]).await;
}
