use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_driver::Progress;
use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Backend, Guest, Launch, SilentGuests};
use capve_site::Operation;
use capve_vm::Binding;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{
    assert_contains, assert_nothing_left, disks_and_seeds, driver_harness::DriverHarness, proxmox,
    three_nodes, writes,
};

#[tokio::test(start_paused = true)]
async fn deletion_at_any_point_of_creation_leaves_nothing_even_after_a_restart() {
    use Operation::*;
    for (operation, restart) in [Download, UploadSeed, Create, Resize, Start]
        .into_iter()
        .flat_map(|at| [(at, false), (at, true)])
    {
        let harness = DriverHarness::new(proxmox(three_nodes()));
        let mut machine = harness.machine("a", json!({}));
        machine.until(|report| report.progress == Progress::Working(Some(operation))).await;
        if restart {
            machine.restart_in(&DriverHarness::new(harness.proxmox.clone()));
        }
        machine.delete().await;
        tokio::time::sleep(Duration::from_secs(300)).await;
        assert_nothing_left(&harness.proxmox);
    }
}

#[tokio::test(start_paused = true)]
async fn deletion_spares_a_stranger_on_the_same_vmid_and_name() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.running("a", json!({})).await;
    let (path, ours) = (machine.path(), machine.vm());
    harness.admin(&format!("POST {path}/status/stop"), json!({})).await;
    harness.admin(&format!("DELETE {path}"), Value::Null).await;
    let stranger = json!({"vmid": machine.claim().vmid, "name": "a", "description": ours.config["description"], "scsi0": "local-lvm:8"});
    harness.admin(&format!("POST /nodes/{}/qemu", ours.node), stranger).await;
    let (before, written) = (harness.proxmox.simulator.vms(), writes(&harness.proxmox).len());

    machine.delete().await;
    assert_eq!(harness.proxmox.simulator.vms(), before);
    assert!(writes(&harness.proxmox)[written..].iter().all(|write| write.contains("capve-seed-")));
    assert_eq!(disks_and_seeds(&harness.proxmox).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_migrated_unnoticed_is_destroyed_on_its_new_node() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.running("a", json!({"node": "pve1"})).await;
    machine.joined = true;
    machine.settle().await;
    harness
        .admin(
            &format!("POST {}/migrate", machine.path()),
            json!({"target": "pve3", "online": 1, "with-local-disks": 1}),
        )
        .await;
    machine.delete().await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn an_offline_node_or_another_proxmox_proves_nothing() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.running("a", json!({"node": "pve2"})).await;
    machine.deleting = true;
    harness.proxmox.simulator.set_online("pve2", false);
    assert_contains(machine.trouble().await, "No route to host");
    machine.restart_in(&DriverHarness::new(proxmox(three_nodes())));
    assert_contains(machine.trouble().await, "another Proxmox cluster");

    harness.proxmox.simulator.set_online("pve2", true);
    machine.restart_in(&harness);
    machine.delete().await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_an_object_neither_owns_nor_destroys_the_originals_vm() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let original = harness.running("a", json!({})).await;
    let written = writes(&harness.proxmox);
    let mut copy = harness.machine("copy", json!({}));
    copy.stored.binding = Binding::Uuid(original.claim().uuid);
    assert_contains(copy.trouble().await, "belongs to ProxmoxMachine/ns/a");
    copy.delete().await;
    assert_eq!(writes(&harness.proxmox), written);
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_lost_its_claim_finds_its_vm_again() {
    for (keeps_provider_id, is_sampled) in [(true, true), (false, true), (false, false)] {
        let mut profile = three_nodes();
        profile.timing.sample_interval = Duration::from_secs(if is_sampled { 10 } else { 200 });
        let harness = DriverHarness::new(proxmox(profile));
        let mut machine = harness.running("a", json!({})).await;
        let claim = machine.claim().clone();
        tokio::time::sleep(Duration::from_secs(20)).await;
        machine.stored.binding =
            if keeps_provider_id { Binding::Uuid(claim.uuid) } else { Binding::Nothing };
        machine.restart_in(&DriverHarness::new(harness.proxmox.clone()));
        // A read that fails must not pass for a VM that is not there.
        crate::support::inject(
            &harness.proxmox,
            "^GET .*/config",
            1,
            capve_simulator::Effect::Drop,
        );
        machine.settle().await;
        assert_eq!((machine.claim().uuid, machine.claim().vmid), (claim.uuid, claim.vmid));
        machine.delete().await;
        assert_nothing_left(&harness.proxmox);
    }
}

struct Deaf(Option<Arc<dyn Guest>>);

#[async_trait]
impl Backend for Deaf {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        Ok(Arc::new(Self(Some(SilentGuests.start(vm).await?))))
    }
}

#[async_trait]
impl Guest for Deaf {
    fn is_running(&self) -> bool {
        self.0.as_ref().unwrap().is_running()
    }

    async fn press_power_button(&self) {}

    async fn kill(&self) {
        self.0.as_ref().unwrap().kill().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_gets_a_minute_to_shut_down_and_is_then_forced() {
    let harness = DriverHarness::new(Proxmox::new(three_nodes(), Arc::new(Deaf(None))).unwrap());
    let mut machine = harness.running("a", json!({})).await;
    let asked = Instant::now();
    machine.delete().await;
    assert!((60..70).contains(&asked.elapsed().as_secs()), "{:?}", asked.elapsed());
    assert_nothing_left(&harness.proxmox);
}
