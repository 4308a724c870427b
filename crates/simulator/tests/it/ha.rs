//! Migrations of VMs that HA manages.

use capve_simulator::Release;
use serde_json::{Value, json};

use crate::cluster::{Cluster, MIGRATE, PRECONDITIONS, live, wait};

const REFUSED: &str = "command 'ha-manager migrate vm:100 pve2' failed: exit code 255";

/// Runs a VM with a shared disk, and enrols it with `resource`.
async fn enrol(cluster: &Cluster, node: &str, vmid: u32, mut resource: Value) {
    cluster.run_vm(node, vmid, json!({"scsi0": "ceph:1"})).await;
    resource["sid"] = json!(format!("vm:{vmid}"));
    cluster.ok("POST /cluster/ha/resources", resource).await;
}

/// A cluster of 9 with the VMs 100, 101 and so on in one resource rule, each on its one of `nodes`.
async fn with_rule(affinity: &str, nodes: &[&str]) -> Cluster {
    let (cluster, mut sids) = (Cluster::new(Release::V9).await, Vec::new());
    for (node, vmid) in nodes.iter().zip(100..) {
        enrol(&cluster, node, vmid, json!({})).await;
        sids.push(format!("vm:{vmid}"));
    }
    wait(10).await;
    let rule = json!({
        "rule": "rule", "type": "resource-affinity", "affinity": affinity, "resources": sids.join(","),
    });
    cluster.ok("POST /cluster/ha/rules", rule).await;
    cluster
}

/// The node that each `qmigrate` task ran on.
fn sources(cluster: &Cluster) -> Vec<String> {
    let tasks = cluster.tasks().into_iter().filter(|task| task.kind == "qmigrate");
    tasks.map(|task| task.node).collect()
}

#[tokio::test(start_paused = true)]
async fn a_request_ends_at_once_and_root_migrates_the_vm_later_with_its_local_disks() {
    let cluster = Cluster::with_vm(json!({"scsi0": "local-lvm:1"})).await;
    cluster.ok("POST /cluster/ha/resources", json!({"sid": "vm:100"})).await;
    let token = cluster.with_privileges(&["VM.Migrate"]);
    token.ok(MIGRATE, json!({"target": "pve2", "online": 1})).await;
    assert_eq!(cluster.tasks().pop().unwrap().kind, "hamigrate");
    for (hastate, node) in
        [("started", "pve1"), ("migrate", "pve1"), ("migrate", "pve1"), ("started", "pve2")]
    {
        let listed = cluster.listed(100).await;
        assert_eq!([&listed["hastate"], &listed["node"]], [hastate, node]);
        wait(10).await;
    }
    let task = cluster.tasks().pop().unwrap();
    assert_eq!((task.kind, &*task.user), ("qmigrate", "root@pam"));
    cluster.assert_runs_on("pve2");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_fails_or_names_a_node_in_maintenance_ends_ok_and_comes_to_nothing() {
    let cluster = Cluster::new(Release::V9).await;
    enrol(&cluster, "pve1", 100, json!({})).await;
    cluster.set_maintenance("pve3", true);
    cluster.fail_migrations(1);
    for target in ["pve3", "pve2"] {
        cluster.ok(MIGRATE, live(target)).await;
        wait(120).await;
        cluster.assert_runs_on("pve1");
    }
    assert_eq!(sources(&cluster), ["pve1"]);
    assert_eq!(cluster.listed(100).await["hastate"], "started");
}

#[tokio::test(start_paused = true)]
async fn a_move_against_a_group_is_carried_out_on_8_and_undone_unless_it_may_stay() {
    for (mut group, end) in [
        (json!({"nodes": "pve1", "restricted": 1, "nofailback": 1}), "pve1"),
        (json!({"nodes": "pve1:2,pve2:1"}), "pve1"),
        (json!({"nodes": "pve1:2,pve2:1", "nofailback": 1}), "pve2"),
    ] {
        let cluster = Cluster::new(Release::V8).await;
        group["group"] = json!("rack");
        cluster.ok("POST /cluster/ha/groups", group).await;
        enrol(&cluster, "pve1", 100, json!({"group": "rack"})).await;
        assert_eq!(cluster.get(PRECONDITIONS).await["allowed_nodes"], json!(["pve2", "pve3"]));
        cluster.ok(MIGRATE, live("pve2")).await;
        wait(120).await;
        cluster.assert_runs_on(end);
        assert_eq!(sources(&cluster).len(), if end == "pve1" { 2 } else { 1 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_against_a_node_rule_is_refused_on_9_if_it_would_be_undone() {
    for (strict, failback, is_refused) in [(1, 0, true), (0, 1, true), (0, 0, false)] {
        let cluster = Cluster::new(Release::V9).await;
        enrol(&cluster, "pve1", 100, json!({"failback": failback})).await;
        let rule = json!({
            "rule": "rack", "type": "node-affinity", "nodes": "pve1,pve3", "strict": strict,
            "resources": "vm:100",
        });
        cluster.ok("POST /cluster/ha/rules", rule).await;
        let told = cluster.get(PRECONDITIONS).await["not_allowed_nodes"]["pve2"].take();
        let ended = cluster.task(MIGRATE, live("pve2")).await;
        wait(120).await;
        if is_refused {
            let blocker = json!({"sid": "vm:100", "cause": "node-affinity"});
            assert_eq!(told, json!({"blocking-ha-resources": [blocker]}));
            ended.assert(REFUSED, "resource 'vm:100' not allowed on target node 'pve2'");
        }
        cluster.assert_runs_on(if is_refused { "pve1" } else { "pve2" });
    }
}

#[tokio::test(start_paused = true)]
async fn a_negative_rule_as_large_as_the_cluster_blocks_migration_maintenance_and_failover() {
    let cluster = with_rule("negative", &["pve1", "pve2", "pve3"]).await;
    let told = cluster.get(PRECONDITIONS).await;
    assert_eq!(told["allowed_nodes"], json!([]));
    assert_eq!(
        told["not_allowed_nodes"]["pve2"]["blocking-ha-resources"],
        json!([{"sid": "vm:101", "cause": "resource-affinity"}])
    );
    cluster.task(MIGRATE, live("pve2")).await.assert(REFUSED, "in negative affinity");
    cluster.set_maintenance("pve1", true);
    wait(120).await;
    cluster.assert_runs_on("pve1");

    cluster.set_maintenance("pve1", false);
    cluster.cut_power("pve1").await;
    wait(200).await;
    assert_eq!(cluster.listed(100).await["hastate"], "recovery");
    cluster.boot("pve1");
    wait(20).await;
    cluster.assert_runs_on("pve1");
}

#[tokio::test(start_paused = true)]
async fn a_positive_rule_takes_the_partners_along() {
    let cluster = with_rule("positive", &["pve1", "pve1"]).await;
    assert_eq!(cluster.get(PRECONDITIONS).await["dependent-ha-resources"], json!(["vm:101"]));
    cluster.ok(MIGRATE, live("pve3")).await;
    wait(120).await;
    assert_eq!([cluster.vm(100).node, cluster.vm(101).node], ["pve3", "pve3"]);
    assert_eq!(sources(&cluster).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn maintenance_moves_only_started_resources_retries_and_brings_back_those_that_fail_back() {
    let cluster = Cluster::new(Release::V9).await;
    enrol(&cluster, "pve1", 100, json!({})).await;
    enrol(&cluster, "pve1", 101, json!({"failback": 0})).await;
    enrol(&cluster, "pve1", 102, json!({"state": "stopped"})).await;
    cluster.run_vm("pve1", 103, json!({})).await;
    let on_pve1 = || Vec::from_iter(cluster.vms().iter().map(|vm| vm.node == "pve1"));

    cluster.fail_migrations(3);
    cluster.set_maintenance("pve1", true);
    wait(120).await;
    assert_eq!(on_pve1(), [false, false, true, true]);
    assert_eq!(sources(&cluster).len(), 5);
    cluster.set_maintenance("pve1", false);
    wait(120).await;
    assert_eq!(on_pve1(), [true, false, true, true]);
    cluster.assert_runs_on("pve1");
}
