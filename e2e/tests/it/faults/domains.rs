//! Failure domains through the real controllers.

use capve_api::keys;
use capve_e2e::{
    ipam,
    proxmox::{Proxmox, TOKEN_ID},
};
use capve_simulator::{Profile, Release};
use serde_json::{Value, json};

use super::machine_harness::{CLUSTER, MACHINE, MachineHarness};
use crate::support::{
    assert_contains, assert_nothing_left, fixture::condition, ha_entries, machine_spec, proxmox,
    three_nodes,
};

const EAST_SECRET: &str = "secrets/east";

/// With machines that leave their node to the scheduler.
fn with(mut harness: MachineHarness, cluster: Value) -> MachineHarness {
    crate::support::merge(&mut harness.cluster_spec, cluster);
    harness.machine_spec = machine_spec(&harness.proxmox, json!({}));
    harness
}

async fn run_in(harness: &MachineHarness, name: &str, domain: &str) -> Value {
    let object = format!("proxmoxmachines/{name}");
    harness.add_named(name, json!({"spec": {"failureDomain": domain}}), json!({}));
    harness.until_true(&object, "Ready").await;
    harness.server.get(&object)["status"].take()
}

fn published(harness: &MachineHarness) -> Value {
    let status = harness.server.get(CLUSTER)["status"].take();
    let domains = status["failureDomains"].as_array().into_iter().flatten();
    Value::from_iter(
        domains.map(|it| (it["name"].as_str().unwrap().to_owned(), it["controlPlane"].clone())),
    )
}

/// The domain `west` is on the cluster's own Proxmox, and `east` on the one that is returned.
async fn two_sites() -> (MachineHarness, Proxmox) {
    let east = proxmox(Profile { name: "east".into(), ..Profile::cluster(Release::V8, 3) });
    let server = json!({"endpoint": "https://pve1.east.invalid", "secretRef": {"name": "east"}});
    let cluster = json!({
        "region": "home", "scheduling": {"vmIDRange": "200-299"}, "abandonAfter": "1m",
        "failureDomains": [{"name": "west"}, {"name": "east", "serverRef": server}],
    });
    let harness = with(MachineHarness::beside(three_nodes(), Some(&east)), cluster);
    harness.add_secret(
        EAST_SECRET,
        &[(keys::TOKEN_ID, TOKEN_ID), (keys::TOKEN_SECRET, &east.token_secret)],
    );
    harness.add_cluster().await;
    (harness, east)
}

#[tokio::test(start_paused = true)]
async fn a_machine_gets_its_domains_nodes_and_bridge_and_a_move_out_is_flagged() {
    let domains = json!([
        {"name": "a", "nodes": ["pve1"], "controlPlane": false},
        {"name": "b", "nodes": ["pve2", "pve3"], "bridge": "vmbr1", "pool": "k8s"},
    ]);
    let harness = with(MachineHarness::new(), json!({"failureDomains": domains}));
    harness.proxmox.simulator.add_pool("k8s");
    harness.proxmox.simulator.set_bridges("pve3", &["vmbr1"]);
    harness.proxmox.change_role(|setup| setup.bridges.push("vmbr1".parse().unwrap())).unwrap();
    harness.add_cluster().await;
    assert_eq!(published(&harness), json!({"a": false, "b": true}));

    let status = run_in(&harness, "a", "b").await;
    assert_eq!(
        [&status["node"], &status["failureDomain"], &status["region"]],
        ["pve3", "b", "simulated"]
    );
    assert_contains(&harness.proxmox.simulator.vms()[0].config["net0"], "bridge=vmbr1");
    harness.bring_up().await;
    harness.until_true(MACHINE, "InFailureDomain").await;
    harness.proxmox.simulator.set_bridges("pve1", &["vmbr0", "vmbr1"]);
    let live = json!({"target": "pve1", "online": 1, "with-local-disks": 1});
    harness.admin(&format!("POST {}/migrate", harness.vm_path()), live).await;
    let message = harness.until_reason(MACHINE, "InFailureDomain", "LeftFailureDomain").await;
    assert_contains(message, "on pve1, outside the failure domain b");
    let machine = harness.server.get(MACHINE);
    assert_eq!(
        [&machine["status"]["failureDomain"], &condition(&machine, "Ready")["status"]],
        ["a", "True"]
    );
    assert!(machine["spec"]["failureDomain"].is_null());

    harness.add_named("b", json!({"spec": {"failureDomain": "typo"}}), json!({}));
    harness.until_reason("proxmoxmachines/b", "Ready", "FailureDomainUnknown").await;
}

#[tokio::test(start_paused = true)]
async fn each_node_is_a_domain_and_takes_no_control_plane_while_it_is_down() {
    let harness = with(MachineHarness::new(), json!({"failureDomainPerNode": true}));
    harness.add_cluster().await;
    assert_eq!(published(&harness), json!({"pve1": true, "pve2": true, "pve3": true}));
    assert_eq!(run_in(&harness, "a", "pve2").await["node"], "pve2");

    harness.proxmox.simulator.set_online("pve3", false);
    let message =
        harness.until_reason(CLUSTER, "FailureDomainsAvailable", "FailureDomainUnavailable").await;
    assert_contains(message, "pve3: offline");
    assert_eq!(published(&harness), json!({"pve1": true, "pve2": true, "pve3": false}));
    harness.proxmox.simulator.set_online("pve1", false);
    harness.until_reason(CLUSTER, "Ready", "ProxmoxUnreachable").await;
    assert_eq!(published(&harness)["pve2"], true);
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_node_is_named_and_a_cluster_with_no_domains_ignores_a_machines() {
    let harness = with(
        MachineHarness::new(),
        json!({"failureDomains": [{"name": "a", "nodes": ["pve1", "pve9"]}]}),
    );
    harness.add_cluster().await;
    let message =
        harness.until_reason(CLUSTER, "FailureDomainsAvailable", "FailureDomainUnavailable").await;
    assert_contains(message, "a: there is no node pve9");
    harness.server.patch(CLUSTER, json!({"spec": {"failureDomains": null}}));
    assert!(run_in(&harness, "a", "any").await["failureDomain"].is_null());
    assert_eq!(published(&harness), json!({}));
}

#[tokio::test(start_paused = true)]
async fn two_sites_have_equal_vmids_and_either_works_through_the_others_outage() {
    let (harness, east) = two_sites().await;
    for (name, domain, region) in [("a", "west", "home"), ("b", "east", "east")] {
        let status = run_in(&harness, name, domain).await;
        assert_eq!(
            json!([status["vmID"], status["failureDomain"], status["region"]]),
            json!([200, domain, region])
        );
    }
    for (down, up, domain, name) in
        [(&east, &harness.proxmox, "west", "c"), (&harness.proxmox, &east, "east", "d")]
    {
        down.simulator.set_online("pve1", false);
        harness.until_reason(CLUSTER, "FailureDomainsAvailable", "ProxmoxUnreachable").await;
        assert_eq!(
            published(&harness),
            json!({"west": domain == "west", "east": domain == "east"})
        );
        run_in(&harness, name, domain).await;
        assert_eq!(up.simulator.vms().len(), 2);
        for object in [CLUSTER, MACHINE, "proxmoxmachines/b"] {
            assert_eq!(condition(&harness.server.get(object), "Ready")["status"], "True");
        }
        down.simulator.set_online("pve1", true);
        harness.until_true(CLUSTER, "FailureDomainsAvailable").await;
    }

    harness.server.delete(EAST_SECRET);
    ["a", "b", "c", "d"]
        .iter()
        .for_each(|name| harness.server.delete(&format!("proxmoxmachines/{name}")));
    harness.server.delete(CLUSTER);
    harness.until_gone(EAST_SECRET).await;
    [&harness.proxmox, &east].into_iter().for_each(assert_nothing_left);
}

#[tokio::test(start_paused = true)]
async fn a_vm_is_never_taken_for_gone_because_the_wrong_site_was_asked() {
    let (harness, east) = two_sites().await;
    let (domains, other) = (harness.cluster_spec["failureDomains"].clone(), "proxmoxmachines/b");
    run_in(&harness, "a", "west").await;
    run_in(&harness, "b", "east").await;
    harness.server.patch(CLUSTER, json!({"spec": {"failureDomains": [{"name": "west"}]}}));
    harness.server.delete(other);
    assert_contains(
        harness.until_reason(other, "Ready", "WrongSite").await,
        "restore the failure domain",
    );

    // With neither its claim nor its Machine, nothing says where to look.
    harness.server.annotate(other, keys::capi::PAUSED);
    let owner = harness.server.get("machines/b");
    harness.server.delete("machines/b");
    harness.server.patch(CLUSTER, json!({"spec": {"failureDomains": domains}}));
    harness.until_reason(other, "Paused", "Paused").await;
    harness.server.patch(other, json!({"metadata": {"annotations": null}, "status": null}));
    harness.until_reason(other, "Ready", "WaitingForOwner").await;
    harness.server.create("machines/b", owner);
    harness.until_gone(other).await;
    assert_nothing_left(&east);
    assert!(harness.proxmox.simulator.vms()[0].running);
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_vm_is_destroyed_on_its_own_site() {
    let (mut harness, east) = two_sites().await;
    harness.machine_spec["node"] = json!("pve2");
    run_in(&harness, "a", "west").await;
    run_in(&harness, "b", "east").await;
    east.simulator.set_online("pve2", false);
    harness.server.delete("proxmoxmachines/b");
    harness.until_reason(CLUSTER, "CleanedUp", "VMAbandoned").await;
    east.simulator.set_online("pve2", true);
    harness.until_true(CLUSTER, "CleanedUp").await;
    assert_nothing_left(&east);
    assert!(harness.proxmox.simulator.vms()[0].running);
}

#[tokio::test(start_paused = true)]
async fn a_control_planes_rollout_ends_with_one_on_each_node() {
    let harness = with(MachineHarness::new(), json!({}));
    harness
        .admin("POST /nodes/pve3/qemu", json!({"vmid": 100, "memory": 200_000, "start": 1}))
        .await;
    harness.add_cluster().await;
    let add = async |name: String| {
        let object = format!("proxmoxmachines/{name}");
        harness.add_named(
            &name,
            json!({}),
            json!({"metadata": {"labels": {keys::capi::CONTROL_PLANE: ""}}}),
        );
        harness.until_true(&object, "Ready").await;
        harness.server.get(&object)["status"]["node"].take()
    };
    for index in 0..3 {
        add(format!("old{index}")).await;
    }
    let outdated = json!({"status": {"conditions": [{"type": "UpToDate", "status": "False"}]}});
    (0..3)
        .for_each(|index| harness.server.patch(&format!("machines/old{index}"), outdated.clone()));
    let mut nodes = Vec::new();
    for index in 0..3 {
        nodes.push(add(format!("new{index}")).await);
        harness.server.delete(&format!("proxmoxmachines/old{index}"));
    }
    assert_eq!(nodes, ["pve1", "pve2", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn after_a_failover_the_same_machine_shows_the_new_host() {
    for release in [Release::V8, Release::V9] {
        let mut harness = MachineHarness::with_ha(release);
        harness.cluster_spec["failureDomains"] =
            json!([{"name": "rack", "nodes": ["pve2", "pve3"]}]);
        harness.machine_spec["placement"] = json!({});
        harness.add_cluster().await;
        run_in(&harness, "a", "rack").await;
        harness.bring_up().await;
        harness.until_true(MACHINE, "HighlyAvailable").await;
        harness.proxmox.simulator.cut_power("pve2").await;
        harness
            .until("the failover", || harness.server.get(MACHINE)["status"]["node"] == "pve3")
            .await;
        harness.proxmox.simulator.boot("pve2");
        harness.audit().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_has_lost_its_claim_and_its_domain_is_not_released() {
    let (harness, _east) = two_sites().await;
    run_in(&harness, "a", "east").await;
    harness.server.annotate(MACHINE, keys::capi::PAUSED);
    harness.server.patch(CLUSTER, json!({"spec": {"failureDomains": null}}));
    harness.server.delete(MACHINE);
    harness.until_reason(MACHINE, "Paused", "Paused").await;
    let lost = json!({"metadata": {"annotations": null}, "status": {"claim": null}});
    harness.server.patch(MACHINE, lost);
    harness.until_reason(MACHINE, "Ready", "FailureDomainUnknown").await;
}

#[tokio::test(start_paused = true)]
async fn a_machines_own_failure_domain_counts_and_ha_keeps_to_it_under_a_new_name() {
    let mut harness = MachineHarness::with_ha(Release::V9);
    let named = |name| json!([{"name": name, "nodes": ["pve2", "pve3"]}]);
    harness.cluster_spec["failureDomains"] = named("old");
    harness.machine_spec["placement"] = json!({});
    harness.machine_spec["failureDomain"] = json!("old");
    harness.add_cluster().await;
    harness.add_machine();
    harness.bring_up().await;
    harness.until_true(MACHINE, "HighlyAvailable").await;
    let before = ha_entries(&harness.proxmox).await;
    assert_contains(&before[1], "pve2,pve3");
    harness.server.patch(CLUSTER, json!({"spec": {"failureDomains": named("new")}}));
    harness
        .until("the name", || harness.server.get(MACHINE)["status"]["failureDomain"] == "new")
        .await;
    assert_eq!(ha_entries(&harness.proxmox).await, before);
}

#[tokio::test(start_paused = true)]
async fn each_domain_gives_its_machines_its_own_pool_vlan_and_name_servers() {
    let mut harness = MachineHarness::new();
    harness.use_pools();
    let far = json!({"addresses": ["198.51.100.10"], "prefix": 24, "gateway": "198.51.100.1"});
    harness.server.create("labpools/far", ipam::pool("far", far));
    let domains = json!([
        {"name": "near", "nodes": ["pve1"], "ipv4Pool": ipam::reference("four")},
        {"name": "far", "nodes": ["pve2"], "ipv4Pool": ipam::reference("far"), "vlan": 20, "nameServers": ["198.51.100.53"]},
    ]);
    let harness = with(harness, json!({"failureDomains": domains}));
    harness.add_cluster().await;

    for (name, address, is_far) in [("near", "192.0.2.11", false), ("far", "198.51.100.10", true)] {
        assert_contains(&run_in(&harness, name, name).await["addresses"], address);
        let mut vms = harness.proxmox.simulator.vms().into_iter();
        let vm = vms.find(|vm| vm.config["name"] == name).unwrap();
        assert_eq!(vm.config["net0"].contains("tag=20"), is_far);
        let seed = harness
            .proxmox
            .simulator
            .file(&vm.node, vm.config["scsi30"].split(',').next().unwrap());
        let seed = String::from_utf8_lossy(&seed.unwrap()).into_owned();
        assert_contains(&seed, &format!("{address}/24"));
        assert_eq!(
            [
                seed.contains("198.51.100.53"),
                seed.contains("198.51.100.1\"") || seed.contains("198.51.100.1\n")
            ],
            [is_far; 2]
        );
    }
    harness.server.delete("proxmoxmachines/far");
    harness.until("its address to be free", || harness.leased().len() == 2).await;
}
