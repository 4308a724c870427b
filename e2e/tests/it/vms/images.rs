//! What becomes of the images of ProxmoxVMs where there is no ProxmoxCluster.

use std::time::Duration;

use capve_api::keys;
use serde_json::json;
use tokio::time::sleep;

use super::vm_harness::VmHarness;
use crate::{
    faults::matrix::Harness,
    support::{bases_and_vms, linked},
};

const HOUR: Duration = Duration::from_secs(3600);

/// How many bases and downloaded files `west` has.
fn cached(harness: &VmHarness) -> [usize; 2] {
    let mut files = harness.west.simulator.volumes();
    files.retain(|volume| volume.contains(":import/"));
    [bases_and_vms(&harness.west).0.len(), files.len()]
}

#[tokio::test(start_paused = true)]
async fn an_image_goes_a_day_after_its_last_vm_whatever_restarts() {
    let harness = VmHarness::of_nodes(1);
    harness.make("stays", json!({"drift": {"interval": "6h"}})).await;
    harness.make("goes", harness.on_image(linked())).await;
    sleep(HOUR).await;
    harness.delete("goes").await;
    sleep(23 * HOUR).await;
    assert_eq!(cached(&harness), [1, 1]);
    harness.injector().crash();
    sleep(2 * HOUR).await;
    assert_eq!(cached(&harness), [0, 0]);
    assert_eq!(harness.server.get("secrets/west")["metadata"]["annotations"][keys::IMAGES], "{}");
}
