//! Every write of every path, broken in every way. A new path is one more entry in `PATHS`.

use std::{collections::BTreeSet, time::Duration};

use capve_simulator::VmSummary;
use capve_site::{Operation, Progress};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::audit::audit;
use crate::support::{
    proxmox,
    rig::{Machine, Rig},
    tap::Break,
    three_nodes,
};

#[derive(Clone, Copy, Debug)]
enum Path {
    /// To a running VM whose seed has been removed.
    Create,
    /// An outsider takes the claimed VMID first.
    CreateAfterLosingTheVmid,
    /// Of a protected VM that still has its seed.
    Delete,
    DeleteHalfMade,
    /// The VM is gone, and a stranger has its VMID and name.
    DeleteAfterReuse,
}

const PATHS: [Path; 5] = [
    Path::Create,
    Path::CreateAfterLosingTheVmid,
    Path::Delete,
    Path::DeleteHalfMade,
    Path::DeleteAfterReuse,
];

async fn take_vmid(rig: &Rig, machine: &Machine) -> Vec<VmSummary> {
    let stranger = json!({"vmid": machine.claim().vmid, "name": "a", "scsi0": "local-lvm:8"});
    rig.admin(&format!("POST /nodes/{}/qemu", machine.claim().node), stranger).await;
    rig.proxmox.simulator.vms()
}

/// Brings a machine to the start of `path`, and returns the strangers' VMs.
async fn prepare(path: Path, rig: &Rig, machine: &mut Machine) -> Vec<VmSummary> {
    let working = |operation| {
        move |report: &capve_site::Report| report.progress == Progress::Working(Some(operation))
    };
    match path {
        Path::Create => {}
        Path::CreateAfterLosingTheVmid => {
            machine.until(working(Operation::UploadSeed)).await;
            return take_vmid(rig, machine).await;
        }
        Path::Delete => drop(machine.settle().await),
        Path::DeleteHalfMade => drop(machine.until(working(Operation::Create)).await),
        Path::DeleteAfterReuse => {
            machine.settle().await;
            let vm = machine.path();
            rig.admin(&format!("PUT {vm}/config"), json!({"protection": 0})).await;
            rig.admin(&format!("POST {vm}/status/stop"), Value::Null).await;
            rig.admin(&format!("DELETE {vm}"), Value::Null).await;
            return take_vmid(rig, machine).await;
        }
    }
    Vec::new()
}

/// Returns the writes that the first manager made on the path.
async fn run(path: Path, broken: Option<(usize, Break)>) -> Vec<String> {
    let rig = Rig::new(proxmox(three_nodes()));
    let mut machine =
        rig.machine("a", json!({"hardware": {"disk": "+46.5G"}, "options": {"protection": true}}));
    let strangers = prepare(path, &rig, &mut machine).await;
    rig.tap.writes.lock().clear();
    if let Some((index, how)) = broken {
        rig.tap.break_after(index, how);
    }

    if matches!(path, Path::Create | Path::CreateAfterLosingTheVmid) {
        machine.settle().await;
        machine.joined = true;
        machine
            .until(|report| {
                report.progress == Progress::Settled
                    && report.claim.as_ref().is_some_and(|claim| claim.seed.is_none())
            })
            .await;
        // A stale read of the last write is still to come.
        machine.settle().await;
        assert!(machine.vm().running);
    } else {
        machine.delete().await;
    }
    assert!(rig.tap.has_struck());
    // Whatever was still on its way lands now.
    sleep(Duration::from_secs(200)).await;
    audit(&rig.proxmox, &mut [machine], &strangers, &BTreeSet::new()).await;
    rig.tap.writes.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn every_write_can_be_broken_in_every_way() {
    for path in PATHS {
        let writes = run(path, None).await;
        assert!(writes.len() >= 2, "{path:?} has nothing to break");
        for (index, write) in writes.iter().enumerate() {
            for how in Break::ALL {
                println!("{path:?}: {how:?} at write {index}, {write}");
                run(path, Some((index, how))).await;
            }
        }
    }
}
