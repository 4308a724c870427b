//! Every write of every path, to Proxmox or to Kubernetes, broken in every way.
//! A new path is one more test here.

use std::{sync::Arc, time::Duration};

use capve_api::keys;
use capve_e2e::proxmox::IMAGE_URL;
use capve_simulator::{Profile, Release};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::images;
use super::machine_harness::{CLUSTER, CREDENTIALS, MACHINE, MachineHarness};
use crate::site::every_disk;
use crate::support::{
    IGNITION, assert_config, bases_and_vms, cappx, count_writes, disks_and_seeds,
    fault_injector::{FaultInjector, WriteFault},
    fixture::GROUP,
    in_pool, linked, merge, on_paused_clock,
};

/// Real controllers, and what they work on.
pub trait Harness {
    fn new() -> Self;
    fn injector(&self) -> Arc<FaultInjector>;
    /// Checks the outcome.
    async fn audit(&self);
}

impl Harness for MachineHarness {
    fn new() -> Self {
        Self::new()
    }

    fn injector(&self) -> Arc<FaultInjector> {
        self.deployment.injector()
    }

    async fn audit(&self) {
        self.audit().await;
    }
}

fn break_every_write(
    prepare: impl AsyncFn(&mut MachineHarness),
    path: impl AsyncFn(&mut MachineHarness),
) {
    break_every_write_in(prepare, path);
}

/// Plays `prepare` and then `path`: once unbroken, and once for each break of each write on `path`.
/// Then it does the same with a token for one pool. Unless `CAPVE_FULL_MATRIX` is set, each write
/// is there broken in only one of the ways, in turn.
pub fn break_every_write_in<S: Harness>(prepare: impl AsyncFn(&mut S), path: impl AsyncFn(&mut S)) {
    let run = async |broken: Option<(usize, WriteFault)>| {
        let mut harness = S::new();
        prepare(&mut harness).await;
        let injector = harness.injector();
        injector.writes.lock().clear();
        if let Some((index, how)) = broken {
            injector.break_after(index, how);
        }
        path(&mut harness).await;
        let writes = injector.writes.lock().clone();
        assert!(injector.has_struck(), "the path has only the writes {writes:?}");
        harness.audit().await;
        writes
    };
    let is_full = std::env::var_os("CAPVE_FULL_MATRIX").is_some();
    for is_in_pool in [false, true] {
        let play = |broken| match is_in_pool {
            true => in_pool(run(broken)),
            false => on_paused_clock(run(broken)),
        };
        println!("unbroken, in a pool: {is_in_pool}");
        let writes = play(None);
        assert!(writes.len() >= 2, "there is nothing to break");
        for (index, write) in writes.iter().enumerate() {
            let mut faults = WriteFault::ALL.to_vec();
            faults.retain(|how| !how.is_repeat_for(write));
            if is_in_pool && !is_full {
                faults = vec![faults[index % faults.len()]];
            }
            for how in faults {
                println!("{how:?} at write {index}, {write}");
                play(Some((index, how)));
            }
        }
    }
}

async fn begin_a_machine(harness: &MachineHarness) {
    harness.add_cluster().await;
    harness.add_machine();
}

async fn run_a_machine(harness: &mut MachineHarness) {
    begin_a_machine(harness).await;
    harness.until_true(MACHINE, "Ready").await;
}

async fn make_a_machine(harness: &mut MachineHarness) {
    begin_a_machine(harness).await;
    harness.bring_up().await;
}

async fn delete_the_machine(harness: &mut MachineHarness) {
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
}

#[test]
fn a_cluster_and_its_machine_are_made_once() {
    break_every_write(async |_| {}, make_a_machine);
}

#[test]
fn a_machine_whose_vmid_an_outsider_takes_moves_on() {
    break_every_write(
        async |harness| {
            begin_a_machine(harness).await;
            harness.until_sent("/download-url").await;
            harness.take_vmid().await;
        },
        async |harness| harness.bring_up().await,
    );
}

#[test]
fn a_machine_that_is_restored_without_its_claim_adopts_its_vm() {
    break_every_write(run_a_machine, async |harness| {
        let metadata = json!({"annotations": null, "finalizers": null});
        harness.server.patch(MACHINE, json!({"metadata": metadata, "status": null}));
        harness.bring_up().await;
    });
}

#[test]
fn a_protected_vm_goes_with_its_seed() {
    break_every_write(run_a_machine, delete_the_machine);
}

#[test]
fn a_half_made_vm_goes() {
    break_every_write(
        async |harness| {
            begin_a_machine(harness).await;
            harness.until_sent("/qemu").await;
        },
        delete_the_machine,
    );
}

#[test]
fn a_stranger_with_the_machines_vmid_and_name_stays() {
    break_every_write(
        async |harness| {
            run_a_machine(harness).await;
            let vm = harness.vm_path();
            harness.admin(&format!("PUT {vm}/config"), json!({"protection": 0})).await;
            harness.admin(&format!("POST {vm}/status/stop"), Value::Null).await;
            harness.admin(&format!("DELETE {vm}"), Value::Null).await;
            harness.take_vmid().await;
        },
        delete_the_machine,
    );
}

async fn abandon_the_machine(harness: &mut MachineHarness) {
    let leased = harness.leased();
    harness.proxmox.simulator.set_online("pve2", false);
    harness.server.annotate(MACHINE, keys::ABANDON);
    delete_the_machine(harness).await;
    sleep(Duration::from_secs(30)).await;
    assert_eq!(harness.leased(), leased, "the VM would come back with an address that is free");
    harness.proxmox.simulator.set_online("pve2", true);
    let has_record = || harness.server.get(CLUSTER).to_string().contains(keys::ABANDONED_PREFIX);
    assert!(has_record(), "the VM has been forgotten");
    harness.until("the record to go", || !has_record()).await;
}

async fn delete_everything(harness: &mut MachineHarness) {
    let (objects, leased) =
        ([CREDENTIALS, CLUSTER, MACHINE, "secrets/bootstrap"], harness.leased());
    objects.iter().for_each(|name| harness.server.delete(name));
    for name in objects {
        harness
            .until(name, || {
                let has_vm = !harness.proxmox.simulator.vms().is_empty();
                assert!(!has_vm || harness.leased() == leased, "an address went before its VM");
                harness.server.get(name).is_null()
            })
            .await;
    }
}

#[test]
fn an_abandoned_vm_goes_when_its_node_returns() {
    break_every_write(run_a_machine, abandon_the_machine);
}

#[test]
fn a_whole_manifest_that_is_deleted_at_once_goes() {
    break_every_write(run_a_machine, delete_everything);
}

#[test]
fn a_storage_and_its_snippets_are_made_once_and_the_snippets_go_after_the_join() {
    break_every_write(async |harness| harness.use_snippets(), make_a_machine);
}

#[test]
fn snippets_and_their_storage_go_with_the_cluster() {
    let prepare = async |harness: &mut MachineHarness| {
        harness.use_snippets();
        run_a_machine(harness).await;
    };
    break_every_write(prepare, delete_everything);
}

#[test]
fn a_guest_that_reads_its_seed_at_every_boot_gets_one_seed_disk() {
    let prepare = async |harness: &mut MachineHarness| {
        harness.bootstrap = IGNITION;
        run_a_machine(harness).await;
    };
    break_every_write(prepare, async |harness| {
        harness.bring_up().await;
        assert_eq!(disks_and_seeds(&harness.proxmox).len(), 2);
    });
}

#[test]
fn snippets_follow_a_vm_to_another_node_during_its_first_boot() {
    let prepare = async |harness: &mut MachineHarness| {
        harness.use_snippets();
        run_a_machine(harness).await;
    };
    break_every_write(prepare, async |harness| {
        let live = json!({"target": "pve3", "online": 1, "with-local-disks": 1});
        harness.admin(&format!("POST {}/migrate", harness.vm_path()), live).await;
        let snippet = harness.claim().unwrap().seed_volumes()[2].to_string();
        harness
            .until("the snippets", || harness.proxmox.simulator.file("pve3", &snippet).is_some())
            .await;
        harness
            .until("the status", || harness.server.get(MACHINE)["status"]["node"] == "pve3")
            .await;
        harness.bring_up().await;
    });
}

#[test]
fn each_address_is_claimed_once() {
    break_every_write(async |harness| harness.use_pools(), make_a_machine);
}

async fn run_a_machine_on_pools(harness: &mut MachineHarness) {
    harness.use_pools();
    run_a_machine(harness).await;
    assert_eq!(harness.leased().len(), 3);
}

#[test]
fn addresses_are_given_back_after_the_vm_has_gone() {
    break_every_write(run_a_machine_on_pools, delete_everything);
}

#[test]
fn an_abandoned_vm_keeps_its_addresses_until_it_has_gone() {
    break_every_write(run_a_machine_on_pools, abandon_the_machine);
}

#[test]
fn a_vm_of_cappx_is_taken_over_while_it_runs_and_goes_with_its_snippet() {
    break_every_write(
        async |harness| harness.add_cluster().await,
        async |harness| {
            harness.add_machine_with(cappx::make_vm(&harness.proxmox, "a", 100).await);
            harness.bring_up().await;
            let switched =
                ["/start", "/shutdown"].map(|ending| count_writes(&harness.proxmox, ending));
            assert_eq!(switched, [1, 0], "only CAPPX has started it");
            delete_the_machine(harness).await;
        },
    );
}

#[test]
fn a_base_and_its_linked_clone_are_made_once() {
    let prepare = async |harness: &mut MachineHarness| {
        merge(&mut harness.machine_spec, linked());
        harness.add_cluster().await;
    };
    break_every_write(prepare, async |harness| {
        harness.add_machine();
        harness.bring_up().await;
        assert_eq!(bases_and_vms(&harness.proxmox).0.len(), 1);
    });
}

async fn with_a_template(harness: &mut MachineHarness) {
    *harness = MachineHarness::on(Profile::shared_storage());
    harness.use_template().await;
    harness.add_cluster().await;
}

#[test]
fn a_templates_clone_is_stripped_moved_and_given_each_disk_once() {
    break_every_write(with_a_template, async |harness| {
        merge(&mut harness.machine_spec, every_disk());
        harness.add_machine();
        harness.bring_up().await;
        assert_eq!(
            disks_and_seeds(&harness.proxmox).len(),
            4 + 7,
            "the template's, and the machine's"
        );
        let config = &harness.proxmox.simulator.vms().pop().unwrap().config;
        assert!(config["tpmstate0"].contains("version=v2.0"), "the template's is too old");
    });
}

#[test]
fn an_unfinished_clone_goes_with_all_that_it_inherited() {
    let prepare = async |harness: &mut MachineHarness| {
        with_a_template(harness).await;
        harness.add_machine();
        harness.until_sent("/clone").await;
    };
    break_every_write(prepare, delete_the_machine);
}

#[test]
fn an_unused_image_goes_with_its_base() {
    let prepare = async |harness: &mut MachineHarness| {
        images::with_a_clone(harness, "local-lvm").await;
        delete_the_machine(harness).await;
    };
    break_every_write(prepare, async |harness| images::until_collected(harness).await);
}

#[test]
fn a_machine_with_an_instance_type_a_gpu_and_a_volume_for_its_version_is_made_once() {
    let prepare = async |harness: &mut MachineHarness| {
        let download = json!({"content": "import", "filename": "v1.36.3.qcow2", "url": IMAGE_URL});
        harness.admin("POST /nodes/pve2/storage/local/download-url", download).await;
        let gpu = json!({"id": "gpu", "map": ["node=pve2,path=0000:01:00.0,id=10de:2204"]});
        harness.admin("POST /cluster/mapping/pci", gpu).await;
        harness
            .proxmox
            .change_role(|setup| setup.pci_mappings = vec!["gpu".parse().unwrap()])
            .unwrap();
        let size = json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxInstanceType", "spec": {"cpu": 6}});
        harness.server.create("proxmoxinstancetypes/big", size);
        harness.machine_spec["image"] =
            json!({"byVersion": [{"volume": "local:import/{version}.qcow2"}], "cloneMode": "Full"});
        merge(
            &mut harness.machine_spec,
            json!({"instanceType": "big", "hardware": {"pciDevices": [{"mapping": "gpu"}]}}),
        );
        harness.add_cluster().await;
    };
    break_every_write(prepare, async |harness| {
        harness.add_machine();
        harness.server.patch("machines/a", json!({"spec": {"version": "v1.36.3"}}));
        harness.bring_up().await;
        assert_config(&harness.proxmox.simulator.vms()[0], "cores=6 hostpci0=mapping=gpu");
    });
}

#[test]
fn a_machine_is_enrolled_in_ha_once_and_goes_with_all_its_entries() {
    for release in [Release::V8, Release::V9] {
        let prepare = async |harness: &mut MachineHarness| {
            *harness = MachineHarness::with_ha(release);
            harness.machine_spec["highAvailability"]["enabled"] = json!(false);
            make_a_machine(harness).await;
        };
        let enrol = async |harness: &mut MachineHarness| {
            harness.server.patch(MACHINE, json!({"spec": {"highAvailability": {"enabled": true}}}));
            harness.until_true(MACHINE, "HighlyAvailable").await;
        };
        break_every_write(prepare, enrol);
        break_every_write(prepare, async |harness| {
            enrol(harness).await;
            delete_the_machine(harness).await;
        });
    }
}

#[test]
fn a_machine_is_let_off_its_node_once_its_local_seed_has_gone() {
    let prepare = async |harness: &mut MachineHarness| {
        *harness = MachineHarness::with_ha(Release::V9);
        harness.machine_spec["placement"] = json!({});
        harness.machine_spec["highAvailability"]["group"] = json!("rack");
        harness.add_ha_rule("rack", "pve2,pve3").await;
        run_a_machine(harness).await;
        harness.until_reason(MACHINE, "HighlyAvailable", "WaitingForNode").await;
    };
    break_every_write(prepare, async |harness| {
        harness.bring_up().await;
        harness.until_true(MACHINE, "HighlyAvailable").await;
    });
}
