//! Every write of a build, and of a copy to another node, broken in every way.

use std::sync::Arc;

use serde_json::json;

use super::{VERSION, add, bases, guests::Guests, harness, until_no_builder, until_ready};
use crate::{
    faults::{
        machine_harness::MachineHarness,
        matrix::{Harness, break_every_write_in},
    },
    support::{assert_nothing_left, fault_injector::FaultInjector, three_nodes},
};

struct Builds(MachineHarness, Arc<Guests>);

impl Harness for Builds {
    fn new() -> Self {
        let (harness, guests) = harness(three_nodes());
        Self(harness, guests)
    }

    fn injector(&self) -> Arc<FaultInjector> {
        self.0.deployment.injector()
    }

    async fn audit(&self) {
        let Self(harness, guests) = self;
        until_no_builder(harness).await;
        assert!(guests.booted().iter().all(|build| *build == 1), "it was built again");
        assert_eq!(guests.builds(), 1);
        harness.deployment.assert_at_rest().await;
        let mut nodes = bases(harness);
        nodes.dedup();
        assert_eq!(bases(harness), nodes, "a node has two bases");
        for machine in harness.server.list("proxmoxmachines") {
            let name = machine["metadata"]["name"].as_str().unwrap();
            harness.server.delete(&format!("proxmoxmachines/{name}"));
        }
        harness.until("all to go", || harness.server.list("proxmoxmachines").is_empty()).await;
        assert_nothing_left(&harness.proxmox);
    }
}

async fn run_on(Builds(harness, _): &mut Builds, node: &str) {
    add(harness, node, VERSION, json!({"node": node}));
    until_ready(harness, node).await;
    until_no_builder(harness).await;
}

#[test]
fn an_image_is_built_once_and_its_builder_goes() {
    break_every_write_in(
        async |builds: &mut Builds| builds.0.add_cluster().await,
        async |builds| run_on(builds, "pve2").await,
    );
}

#[test]
fn a_prepared_image_is_copied_to_another_node_once() {
    let prepare = async |builds: &mut Builds| {
        builds.0.add_cluster().await;
        run_on(builds, "pve2").await;
    };
    break_every_write_in(prepare, async |Builds(harness, _)| {
        add(harness, "b", VERSION, json!({"node": "pve3"}));
        harness.until_sent("/migrate").await;
        let is_there = |base: &capve_simulator::VmSummary| {
            base.node == "pve3" && base.config.contains_key("template")
        };
        harness.until("the copy", || harness.proxmox.simulator.vms().iter().any(is_there)).await;
    });
}
