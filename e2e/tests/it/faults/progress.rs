//! Long downloads and copies.

use std::time::Duration;

use tokio::time::sleep;

use super::machine_harness::{MACHINE, MachineHarness};
use crate::support::{fixture::condition, linked, merge, three_nodes};

/// Each reason that the machine has until it runs, with the percentage in its message.
async fn stages(harness: &MachineHarness) -> Vec<String> {
    harness.add_cluster().await;
    harness.add_machine();
    let mut seen = Vec::new();
    while condition(&harness.server.get(MACHINE), "Ready")["status"] != "True" {
        let ready = condition(&harness.server.get(MACHINE), "Ready").clone();
        let (reason, message) =
            (ready["reason"].as_str().unwrap_or_default(), ready["message"].to_string());
        assert_ne!(reason, "TaskOverdue", "it is making progress");
        seen.extend(
            message
                .split_once('(')
                .map(|(_, share)| format!("{reason} {}", &share[..share.find('%').unwrap()])),
        );
        sleep(Duration::from_secs(1)).await;
    }
    seen.dedup();
    seen
}

#[tokio::test(start_paused = true)]
async fn each_tenth_shows_in_the_message_and_no_task_that_moves_is_overdue() {
    for (is_linked, copying) in [(false, "Provisioning"), (true, "BuildingTemplate")] {
        let mut profile = three_nodes();
        (profile.timing.download, profile.timing.copy) =
            (Duration::from_secs(600), Duration::from_secs(600));
        let mut harness = MachineHarness::on(profile);
        if is_linked {
            merge(&mut harness.machine_spec, linked());
        }
        let tenths = |reason| (0..10).map(move |tenth| format!("{reason} {}", 10 * tenth));
        assert_eq!(
            stages(&harness).await,
            Vec::from_iter(tenths("DownloadingImage").chain(tenths(copying)))
        );
    }
}
