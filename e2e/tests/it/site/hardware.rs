use std::time::Duration;

use capve_api::ProxmoxMachine;
use capve_driver::DriverEvent;
use capve_simulator::{Profile, StorageKind};
use capve_site::Operation;
use serde_json::{Value, json};

use crate::support::{
    assert_config, assert_contains, assert_nothing_left, disks_and_seeds,
    driver_harness::{self, DriverHarness},
    linked, merge, proxmox, three_nodes, writes,
};

/// Every hardware and option field that a token may set, with each flag set to `flag`.
pub fn every_option(flag: bool) -> Value {
    json!({
        "hardware": {
            "cpu": 3, "sockets": 2, "cpuType": "host", "cpuLimit": 0, "memory": 2048, "disk": "+1.5G", "bios": "seabios", "machine": "q35",
            "networkDevice": {
                "model": "e1000", "bridge": "vmbr0", "firewall": flag, "linkDown": flag, "macAddr": "02:AA:00:00:00:01",
                "mtu": 1400, "queues": 0, "rate": "12.5", "tag": 7, "trunks": [10, 20],
            },
        },
        "options": {
            "acpi": flag, "balloon": 0, "description": "mine; a=b&c", "kvm": flag, "localTime": flag, "numa": flag,
            "onBoot": flag, "osType": "other", "protection": flag, "reboot": flag, "shares": 0, "tablet": flag,
            "tags": ["k8s", "a;b"], "template": false, "timeDriftFix": flag, "vcpus": 4,
            "extraConfig": {"watchdog": "model=i6300esb"},
        },
    })
}

pub fn root_options() -> Value {
    json!({"options": {"arch": "aarch64", "cpuAffinity": "0-1", "hugePages": 0, "keepHugePages": false, "vmGenerationID": "0"}})
}

#[tokio::test(start_paused = true)]
async fn an_empty_spec_gets_the_documented_defaults() {
    let machine = DriverHarness::new(proxmox(three_nodes())).running("a", json!({})).await;
    let (vm, config) = (machine.vm(), machine.vm().config);
    assert_config(
        &vm,
        "name=a cores=2 memory=4096 cpu=cputype=x86-64-v2-AES scsihw=virtio-scsi-single ostype=l26",
    );
    assert_config(
        &vm,
        &format!("onboot=1 agent=1 serial0=socket smbios1=uuid={}", machine.claim().uuid),
    );
    assert!(
        config["net0"].starts_with("virtio=02:")
            && config["net0"].ends_with(",bridge=vmbr0,firewall=1")
    );
    assert_contains(&config["scsi0"], "discard=on,iothread=1,size=50G,ssd=1");
    let uuid = machine.claim().uuid;
    assert_eq!(
        config["description"],
        format!("capve-owner: ProxmoxMachine/ns/a installation=tests uuid={uuid}")
    );
}

#[tokio::test(start_paused = true)]
async fn every_field_reaches_the_vm_false_and_zero_included() {
    for (flag, source) in
        [(false, json!({})), (true, json!({})), (false, linked()), (true, linked())]
    {
        let (harness, mut spec) = (DriverHarness::new(proxmox(three_nodes())), every_option(flag));
        merge(&mut spec, source);
        let mut machine = harness.running("a", spec).await;
        let (vm, config, f) = (machine.vm(), machine.vm().config, u8::from(flag));
        assert_config(
            &vm,
            "cores=3 sockets=2 cpu=cputype=host cpulimit=0 memory=2048 bios=seabios",
        );
        assert_config(
            &vm,
            "balloon=0 ostype=other shares=0 tags=a;b;cluster-c;k8s;worker vcpus=4 machine=q35 watchdog=model=i6300esb",
        );
        assert_config(
            &vm,
            &format!(
                "acpi={f} kvm={f} localtime={f} numa={f} onboot={f} protection={f} reboot={f} tablet={f} tdf={f}"
            ),
        );
        let nic = format!(
            "e1000=02:aa:00:00:00:01,bridge=vmbr0,firewall={f},link_down={f},mtu=1400,queues=0,rate=12.5,tag=7,trunks=10;20"
        );
        assert_eq!(config["net0"], nic);
        assert_contains(&config["scsi0"], "size=5G");
        assert!(config["description"].starts_with("mine; a=b&c\n"));
        machine.delete().await;
        assert_nothing_left(&harness.proxmox);
    }
}

#[tokio::test(start_paused = true)]
async fn root_only_keys_work_with_roots_password_and_are_refused_by_name_with_a_token() {
    let proxmox = proxmox(three_nodes());
    let mut machine = DriverHarness::new(proxmox.clone()).machine("a", root_options());
    assert_contains(machine.trouble().await, "affinity, arch, hugepages, keephugepages, vmgenid");
    assert_eq!((writes(&proxmox).len(), machine.stored.binding.claim()), (0, None));

    machine.restart_in(&DriverHarness::with_credentials(driver_harness::root(&proxmox), proxmox));
    machine.settle().await;
    assert_config(
        &machine.vm(),
        "affinity=0-1 arch=aarch64 bios=ovmf numa=1 hugepages=any keephugepages=0 vmgenid=0",
    );
}

/// UEFI, a TPM, and three further disks, of which `vault` is kept.
pub fn every_disk() -> Value {
    json!({
        "hardware": {"bios": "ovmf", "tpm": true},
        "disks": [
            {"name": "etcd", "size": "1.5G", "cache": "writeback", "backup": false, "ssd": false},
            {"name": "root", "discard": false, "iothread": false},
            {"name": "bulk", "size": "100G", "storage": "ceph"},
            {"name": "vault", "size": "2G", "storage": "ceph", "keep": true},
        ],
        "storage": "local-lvm",
    })
}

#[tokio::test(start_paused = true)]
async fn every_disk_is_there_before_the_first_boot_and_all_but_a_kept_one_go() {
    for source in [json!({}), linked()] {
        let (harness, mut spec) =
            (DriverHarness::new(proxmox(Profile::shared_storage())), every_disk());
        merge(&mut spec, source);
        let mut machine = harness.machine("a", spec);
        machine.until(driver_harness::working(Operation::Start)).await;
        let config = machine.vm().config;
        for (key, parts) in [
            ("scsi0", "local-lvm: discard=ignore iothread=0 size=50G"),
            ("scsi1", "local-lvm:vm- size=1536M backup=0 cache=writeback ssd=0 serial=capve-etcd"),
            ("scsi2", "ceph:vm- size=100G discard=on iothread=1 ssd=1"),
            ("scsi3", "ceph:vm-9 -capve- size=2G serial=capve-vault"),
            ("efidisk0", "local-lvm:vm- efitype=4m"),
            ("tpmstate0", "local-lvm:vm- version=v2.0"),
        ] {
            parts.split(' ').for_each(|part| assert_contains(&config[key], part));
        }
        machine.settle().await;
        machine.delete().await;
        let kept = config["scsi3"].split(',').next().unwrap();
        assert_eq!(disks_and_seeds(&harness.proxmox), [kept]);
        assert!(machine.events.contains(&DriverEvent::KeptDisk(kept.parse().unwrap())));
        assert!(!machine.events.iter().any(|note| matches!(note, DriverEvent::Warnings { .. })));
    }
}

#[tokio::test(start_paused = true)]
async fn a_kept_disk_survives_the_reuse_of_its_vmid_and_on_local_storage_prevents_migration() {
    for (kind, migrates) in
        [(StorageKind::LvmThin, false), (StorageKind::Dir, false), (StorageKind::Nfs, true)]
    {
        let mut profile = three_nodes();
        profile.storages[1].kind = kind;
        let harness = DriverHarness::new(proxmox(profile));
        let disks = json!([{"name": "vault", "size": "1G", "keep": true}]);
        let mut machine =
            harness.running("a", json!({"vmID": 120, "node": "pve1", "disks": disks})).await;
        machine.joined = true;
        machine.settle().await;
        let live = json!({"target": "pve2", "online": 1, "with-local-disks": 1});
        assert_eq!(
            harness.proxmox.admin("POST /nodes/pve1/qemu/120/migrate", live).await.is_ok(),
            migrates
        );
        machine.delete().await;

        harness.admin("POST /nodes/pve1/qemu", json!({"vmid": 120, "scsi0": "local-lvm:1"})).await;
        harness
            .admin("DELETE /nodes/pve1/qemu/120?destroy-unreferenced-disks=1", Value::Null)
            .await;
        assert!(
            matches!(&disks_and_seeds(&harness.proxmox)[..], [kept] if kept.contains("-vault"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_on_a_storage_that_is_missing_is_named() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    assert_contains(harness.machine("a", every_disk()).trouble().await, "has no storage ceph");
}

/// Makes the mapping `gpu`, with a device on each of `nodes`.
pub async fn map_gpus(harness: &DriverHarness, nodes: &[&str]) {
    let devices = nodes
        .iter()
        .zip(1..)
        .map(|(node, bus)| format!("node={node},path=0000:0{bus}:00.0,id=10de:2204"));
    harness
        .admin("POST /cluster/mapping/pci", json!({"id": "gpu", "map": Vec::from_iter(devices)}))
        .await;
}

#[tokio::test(start_paused = true)]
async fn machines_with_a_gpu_go_only_where_one_is_free() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    map_gpus(&harness, &["pve2", "pve3", "pve3"]).await;
    harness
        .admin("POST /nodes/pve2/qemu", json!({"vmid": 100, "hostpci0": "01:00", "start": 1}))
        .await;
    let spec = json!({"hardware": {"machine": "q35", "pciDevices": [{"mapping": "gpu", "pcie": true, "romBar": false}]}});
    let mut machines = ["a", "b", "c"].map(|name| harness.machine(name, spec.clone()));
    assert_contains(machines[0].trouble().await, "lack Mapping.Use");

    harness.proxmox.change_role(|setup| setup.pci_mappings = vec!["gpu".parse().unwrap()]).unwrap();
    tokio::time::sleep(Duration::from_secs(30)).await;
    let [a, b, c] = &mut machines;
    tokio::join!(a.settle(), b.settle());
    assert_eq!([a.vm().node, b.vm().node], ["pve3"; 2]);
    assert_config(&a.vm(), "hostpci0=mapping=gpu,pcie=1,rombar=0");
    assert_contains(
        c.trouble().await,
        "[pve2, pve3] has too few free devices of the PCI mapping gpu",
    );
    a.delete().await;
    c.settle().await;
}

#[test]
fn raw_keys_reach_neither_identity_nor_disks_nor_the_host() {
    let keys = "smbios1 description name scsi0 scsi5 unused0 boot net0 args hookscript hostpci0 usb0 serial1 \
                virtiofs0 cicustom lock template vmid delete archive start";
    let cases = keys.split(' ').map(|key| (key, "a")).chain([("vga", "std\nargs: -a")]);
    for (key, value) in cases {
        let spec = json!({"image": {"volume": "a1:import/a.raw"}, "options": {"extraConfig": {key: value}}});
        let machine = ProxmoxMachine::new("a", serde_json::from_value(spec).unwrap());
        let refusal =
            capve_spec::machine::new_vm(&machine, &Default::default(), Default::default())
                .unwrap_err();
        assert_contains(refusal, &format!("options.extraConfig[{key}]"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_gpu_that_is_shared_is_not_handed_out_whole() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    map_gpus(&harness, &["pve2"]).await;
    harness.proxmox.change_role(|setup| setup.pci_mappings = vec!["gpu".parse().unwrap()]).unwrap();
    let spec = |mdev: Option<&str>| json!({"hardware": {"pciDevices": [{"mapping": "gpu", "mdev": mdev}]}});
    for name in ["a", "b"] {
        harness.running(name, spec(Some("nvidia-63"))).await;
    }
    assert_contains(harness.machine("c", spec(None)).trouble().await, "too few free devices");
}

#[tokio::test(start_paused = true)]
async fn a_kept_disk_that_was_moved_and_another_machines_disk_are_not_destroyed_silently() {
    let harness = DriverHarness::new(proxmox(Profile::shared_storage()));
    let mut machine = harness.running("a", every_disk()).await;
    let other = harness.running("b", every_disk()).await.vm();
    let wwn = other.config["scsi1"].split(',').find(|part| part.starts_with("wwn=")).unwrap();
    let moved = json!({"disk": "scsi3", "storage": "local-lvm", "delete": 1});
    harness.admin(&format!("POST {}/move_disk", machine.path()), moved).await;
    harness
        .admin(
            &format!("PUT {}/config", machine.path()),
            json!({"scsi9": format!("ceph:1,serial=capve-etcd,{wwn}")}),
        )
        .await;
    machine.deleting = true;
    let [kept, reassigned] = ["scsi3", "scsi9"]
        .map(|key| machine.vm().config[key].split(',').next().unwrap().to_owned());
    let trouble = machine.trouble().await;
    assert_contains(&trouble, &format!("{kept}, which the spec keeps"));
    assert_contains(&trouble, &format!("{reassigned}, which was attached"));
}

#[tokio::test(start_paused = true)]
async fn a_tag_of_ours_that_the_datacenter_refuses_is_left_out() {
    for source in [json!({}), linked()] {
        let harness = DriverHarness::new(proxmox(three_nodes()));
        harness.proxmox.simulator.register_tag("worker");
        assert_config(&harness.running("a", source).await.vm(), "tags=cluster-c");
    }
}

#[tokio::test(start_paused = true)]
async fn an_arm_clone_has_its_architecture_before_it_gets_its_efi_disk() {
    let (proxmox, mut spec) = (proxmox(three_nodes()), root_options());
    merge(&mut spec, linked());
    DriverHarness::with_credentials(driver_harness::root(&proxmox), proxmox.clone())
        .running("a", spec)
        .await;
    let requests = proxmox.simulator.requests();
    let first =
        |key| requests.iter().position(|request| request.parameters.contains_key(key)).unwrap();
    assert!(first("newid") < first("arch") && first("arch") < first("efidisk0"));
}
