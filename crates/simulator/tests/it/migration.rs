//! Migrations that begin: how they go, and what they leave.

use capve_simulator::{Cpu, Release, StorageKind, StorageProfile};
use serde_json::{Value, json};

use crate::cluster::{Cluster, MIGRATE, live, wait};

#[tokio::test(start_paused = true)]
async fn a_vm_is_locked_on_its_source_until_it_runs_on_the_target_without_a_restart() {
    let cluster = Cluster::with_vm(json!({"scsi0": "local-lvm:8"})).await;
    let disk = cluster.disks()[0].id;
    let upid = cluster.with_privileges(&["VM.Migrate"]).call(MIGRATE, live("pve2")).await.unwrap();
    wait(1).await;
    let listed = cluster.listed(100).await;
    assert_eq!([&listed["node"], &listed["lock"]], ["pve1", "migrate"]);
    assert_eq!(cluster.disks().len(), 2, "both nodes hold the disk meanwhile");
    cluster.assert_refused("GET /nodes/pve2/qemu/100/config", Value::Null, "does not exist").await;
    cluster.assert_refused(MIGRATE, live("pve3"), "VM is locked (migrate)").await;

    cluster.end_of(&upid).await.assert("OK", "migration finished successfully (duration 00:00:03)");
    cluster.assert_runs_on("pve2");
    cluster.assert_refused("GET /nodes/pve1/qemu/100/config", Value::Null, "does not exist").await;
    let disks = Vec::from_iter(cluster.disks().into_iter().map(|it| (it.id, it.node)));
    assert_eq!(disks, [(disk, Some("pve2".to_owned()))]);
    assert_eq!(cluster.tasks().iter().filter(|task| task.kind == "qmstart").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn mirrored_disks_are_numbered_anew_and_a_volume_that_no_config_names_stays_behind() {
    let cluster = Cluster::with_vm(json!({"scsi1": "local-lvm:1"})).await;
    for (key, size) in [("scsi0", "local-lvm:2"), ("scsi2", "local-lvm:3")] {
        cluster.ok("PUT /nodes/pve1/qemu/100/config", json!({key: size})).await;
    }
    cluster.ok("PUT /nodes/pve1/qemu/100/config", json!({"delete": "scsi2"})).await;
    let stray = json!({"filename": "vm-100-disk-7", "vmid": 100, "size": "1G"});
    cluster.call("POST /nodes/pve1/storage/local-lvm/content", stray).await.unwrap();
    assert_eq!(cluster.vm(100).config["scsi0"], "local-lvm:vm-100-disk-1,size=2G");

    cluster.ok(MIGRATE, live("pve2")).await;
    let config = cluster.vm(100).config;
    assert_eq!(config["scsi0"], "local-lvm:vm-100-disk-0,format=raw,size=2G");
    assert_eq!(config["scsi1"], "local-lvm:vm-100-disk-1,format=raw,size=1G");
    assert_eq!(config["unused0"], "local-lvm:vm-100-disk-2");
    assert_eq!(cluster.disks_on("pve1"), ["local-lvm:vm-100-disk-7"]);
}

#[tokio::test(start_paused = true)]
async fn targetstorage_moves_disks_and_needs_more_privileges() {
    let cluster = Cluster::with_vm(json!({"scsi0": "local-lvm:8"})).await;
    let mut parameters = live("pve2");
    parameters["targetstorage"] = json!("local-lvm:ceph");
    for (held, lacking) in [("VM.Audit", "VM.Config.Disk"), ("VM.Config.Disk", "AllocateSpace")] {
        let token = cluster.with_privileges(&["VM.Migrate", held]);
        token.assert_refused(MIGRATE, parameters.clone(), lacking).await;
    }
    cluster.ok(MIGRATE, parameters).await;
    assert_eq!(cluster.volumes(), ["ceph:vm-100-disk-0"]);
}

#[tokio::test(start_paused = true)]
async fn a_cloud_init_drive_goes_along_and_a_missing_snippet_fails_only_the_next_start() {
    let cluster = Cluster::new(Release::V9).await;
    cluster.set_file("pve1", "local:snippets/a.yml", Some("#cloud-config".into()));
    let config = json!({"ide2": "local-lvm:cloudinit", "cicustom": "user=local:snippets/a.yml"});
    cluster.run_vm("pve1", 100, config).await;
    cluster.ok(MIGRATE, json!({"target": "pve2", "online": 1})).await;
    assert_eq!(cluster.disks_on("pve2"), ["local-lvm:vm-100-cloudinit"]);
    let reboot = cluster.task("POST /nodes/pve2/qemu/100/status/reboot", Value::Null).await;
    assert_eq!(reboot.status, "volume 'local:snippets/a.yml' does not exist");
}

#[tokio::test(start_paused = true)]
async fn a_failure_in_flight_leaves_the_vm_running_where_it_was_and_nothing_on_the_target() {
    let cluster = Cluster::with_vm(json!({"scsi0": "local-lvm:8"})).await;
    let before = (cluster.vms(), cluster.disks());
    cluster.fail_migrations(2);
    for _ in 0..2 {
        let ended = cluster.task(MIGRATE, live("pve2")).await;
        ended.assert("migration problems", "ERROR: online migrate failure - aborting");
        assert_eq!((cluster.vms(), cluster.disks()), before);
    }
    cluster.ok(MIGRATE, live("pve2")).await;
}

#[tokio::test(start_paused = true)]
async fn a_target_that_cannot_start_the_vm_keeps_the_disks_that_it_made() {
    type Break = fn(&Cluster);
    let breaks: [(Break, &str); 3] = [
        (|it| it.set_bridges("pve2", &[]), "[pve2] bridge 'vmbr0' does not exist"),
        (|it| it.set_kvm_broken("pve2", true), "[pve2] KVM virtualisation configured, but not"),
        (|it| it.set_cpu("pve2", Cpu::default().without(&["avx2"])), "requested features"),
    ];
    for (break_target, cause) in breaks {
        let config =
            json!({"scsi0": "local-lvm:8", "net0": "virtio,bridge=vmbr0", "cpu": "x86-64-v3"});
        let cluster = Cluster::with_vm(config).await;
        break_target(&cluster);
        cluster.task(MIGRATE, live("pve2")).await.assert("migration problems", cause);
        cluster.assert_runs_on("pve1");
        assert_eq!(cluster.disks_on("pve2"), ["local-lvm:vm-100-disk-0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_is_inactive_or_full_on_the_target_fails_the_start_there() {
    let cluster = Cluster::new(Release::V9).await;
    cluster.add_storage(StorageProfile::new("thick", StorageKind::Lvm, "images", 10));
    cluster.run_vm("pve1", 100, json!({"scsi0": "thick:8", "scsi1": "ceph:1"})).await;
    cluster.run_vm("pve2", 101, json!({"scsi0": "thick:8"})).await;
    cluster.task(MIGRATE, live("pve2")).await.assert("migration problems", "not enough free space");
    cluster.deactivate_storage("pve3", "ceph");
    cluster.task(MIGRATE, live("pve3")).await.assert("migration problems", "'ceph' is not online");
    cluster.assert_runs_on("pve1");
}

#[tokio::test(start_paused = true)]
async fn a_guest_with_its_hosts_cpu_is_lost_on_a_node_that_lacks_a_flag_that_it_started_with() {
    let cluster = Cluster::with_vm(json!({"cpu": "host"})).await;
    let older = Cpu::default().without(&["avx512f"]);
    cluster.set_cpu("pve3", older);
    let status = cluster.get("GET /nodes/pve3/status").await;
    assert!(!status["cpuinfo"]["flags"].as_str().unwrap().contains("avx512f"));

    let ended = cluster.task(MIGRATE, live("pve3")).await;
    ended.assert("migration problems", "ERR: resume failed - VM 100 not running");
    let vm = cluster.vm(100);
    assert_eq!((&*vm.node, vm.running, vm.config.get("lock")), ("pve3", false, None));

    cluster.ok("POST /nodes/pve3/qemu/100/status/start", Value::Null).await;
    cluster.ok("POST /nodes/pve3/qemu/100/migrate", live("pve1")).await;
    cluster.ok(MIGRATE, live("pve3")).await;
    cluster.assert_runs_on("pve3");
}

#[tokio::test(start_paused = true)]
async fn a_source_that_dies_leaves_the_lock_and_a_target_that_dies_does_not() {
    for (dead, status, lock) in
        [("pve1", "unexpected status", Some("migrate")), ("pve2", "migration problems", None)]
    {
        let cluster = Cluster::with_vm(json!({"scsi0": "ceph:8"})).await;
        let upid = cluster.call(MIGRATE, live("pve2")).await.unwrap();
        wait(1).await;
        cluster.cut_power(dead).await;
        assert_eq!(cluster.until_ended(upid.as_str().unwrap()).await.unwrap(), status);
        let vm = cluster.vm(100);
        assert_eq!((&*vm.node, vm.config.get("lock").map(String::as_str)), ("pve1", lock));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_starts_its_onboot_vms_when_it_boots_unless_it_has_lost_kvm() {
    let cluster = Cluster::with_vm(json!({"onboot": 1})).await;
    for is_broken in [true, false] {
        cluster.cut_power("pve1").await;
        cluster.set_kvm_broken("pve1", is_broken);
        cluster.boot("pve1");
        wait(1).await;
        assert_eq!(cluster.vm(100).running, !is_broken);
    }
}
