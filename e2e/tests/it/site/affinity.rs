use std::time::Duration;

use capve_simulator::Container;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::placement::nodes;
use crate::support::{assert_contains, driver_harness::DriverHarness, proxmox, three_nodes};

pub fn rule(kind: &str, required: bool) -> Value {
    json!({"placement": {kind: [{"group": "db", "required": required}]}})
}

#[tokio::test(start_paused = true)]
async fn guests_made_by_hand_join_by_their_tag_and_only_a_required_rule_waits() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.admin("POST /nodes/pve1/qemu", json!({"vmid": 100, "tags": "a;DB"})).await;
    let container = Container { node: "pve2".into(), cores: 1, memory_gib: 1, tags: "db".into() };
    harness.proxmox.simulator.add_container(101, container);
    let mut first = harness.running("a", rule("antiAffinity", true)).await;
    assert_eq!((&*first.vm().node, &*first.vm().config["tags"]), ("pve3", "cluster-c;db;worker"));

    let mut waiting = harness.machine("b", rule("antiAffinity", true));
    assert_contains(
        waiting.trouble().await,
        "[pve1, pve2, pve3] has a member of the anti-affinity group db",
    );
    // Nor may another member come to a VM that requires to be alone.
    let more =
        join_all(["c", "d", "e"].map(|name| harness.running(name, rule("antiAffinity", false))))
            .await;
    assert!(!nodes(&more).contains(&"pve3".to_owned()));
    first.delete().await;
    sleep(Duration::from_secs(10)).await;
    assert_eq!(waiting.settle().await.vm.unwrap().node.as_str(), "pve3");
}

#[tokio::test(start_paused = true)]
async fn affinity_outweighs_the_spread_and_only_a_required_one_waits_for_room() {
    for required in [false, true] {
        let (harness, mut spec) =
            (DriverHarness::new(proxmox(three_nodes())), rule("affinity", required));
        spec["hardware"]["memory"] = json!(80 * 1024);
        let together =
            join_all(["a", "b", "c"].map(|name| harness.running(name, spec.clone()))).await;
        assert_eq!(nodes(&together), ["pve1"; 3]);
        let mut last = harness.machine("d", spec);
        match required {
            true => assert_contains(
                last.trouble().await,
                "[pve2, pve3] has no member of the affinity group db",
            ),
            false => assert_eq!(last.settle().await.vm.unwrap().node.as_str(), "pve2"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_with_no_vm_yet_is_a_member_even_after_a_restart() {
    let (harness, mut spec) =
        (DriverHarness::new(proxmox(three_nodes())), rule("antiAffinity", true));
    spec["node"] = json!("pve2");
    let mut first = harness.machine("a", spec.clone());
    first.pass().await;
    let restarted = DriverHarness::new(harness.proxmox.clone());
    first.restart_in(&restarted);
    assert_contains(restarted.machine("b", spec).trouble().await, "[pve2] has a member");
    assert_eq!(harness.proxmox.simulator.vms(), []);
}
