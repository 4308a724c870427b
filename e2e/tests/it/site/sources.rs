//! Machines from the user's own templates and volumes.

use capve_e2e::proxmox::IMAGE_URL;
use capve_simulator::{Profile, StorageKind};
use capve_site::Operation;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    assert_config, assert_contains, count_writes, disks_and_seeds,
    driver_harness::{DriverHarness, Machine, working},
    merge, proxmox, revoke,
    templates::{self, NAME, by_name, until_sampled},
    three_nodes, writes,
};

async fn with_template(profile: Profile, storage: &str, changes: Value) -> DriverHarness {
    let harness = DriverHarness::new(proxmox(profile));
    templates::build(&harness.proxmox, "pve1", 900, storage, changes).await;
    until_sampled().await;
    harness
}

fn on(node: &str, storage: Option<&str>, mode: &str) -> Value {
    let mut spec = by_name(mode);
    merge(&mut spec, json!({"node": node, "storage": storage}));
    spec
}

/// The `full` of each clone so far.
fn clones(harness: &DriverHarness) -> Vec<String> {
    let requests = harness
        .proxmox
        .simulator
        .requests()
        .into_iter()
        .filter(|request| request.path.ends_with("/clone"));
    let full = requests.map(|mut request| {
        assert!(!["storage", "format"].iter().any(|key| request.parameters.contains_key(*key)));
        request.parameters.remove("full").unwrap()
    });
    full.collect()
}

#[tokio::test(start_paused = true)]
async fn however_it_is_made_a_machine_has_nothing_of_its_template_but_what_the_guest_may_need() {
    let plain = DriverHarness::new(proxmox(three_nodes()))
        .running("a", json!({"hardware": {"machine": "q35"}}))
        .await
        .vm();
    for (node, storage, mode, disk, full) in [
        ("pve1", None, "Auto", "ceph:base-900-", Some("0")),
        ("pve2", None, "Linked", "ceph:base-900-", Some("0")),
        ("pve1", None, "Full", "ceph:vm-", None),
        ("pve2", None, "Full", "ceph:vm-", Some("1")),
        ("pve1", Some("local-lvm"), "Auto", "local-lvm:vm-", None),
        ("pve2", Some("local-lvm"), "Auto", "local-lvm:vm-", Some("0")),
        ("pve3", Some("local-lvm"), "Full", "local-lvm:vm-", Some("0")),
    ] {
        let harness = with_template(Profile::shared_storage(), "ceph", json!({})).await;
        let before = (harness.proxmox.simulator.vms(), disks_and_seeds(&harness.proxmox));
        let mut machine = harness.running("a", on(node, storage, mode)).await;
        let vm = machine.vm();
        assert!(vm.node == node && vm.config["virtio0"].starts_with(disk), "{vm:?}");
        assert_eq!(clones(&harness), Vec::from_iter(full));
        let further = vm.config.keys().filter(|key| !plain.config.contains_key(*key));
        assert_eq!(Vec::from_iter(further), ["tpmstate0", "virtio0"]);
        assert_config(&vm, "boot=order=virtio0;scsi30 cpu=host scsihw=lsi");
        assert_eq!(vm.config["description"], machine.claim().owner_line().to_string());
        let own = ["description", "meta", "net0", "scsi0", "scsi30", "smbios1", "vmgenid"];
        let is_plain = |key: &str| !own.contains(&key) && !["boot", "cpu", "scsihw"].contains(&key);
        for (key, value) in plain.config.iter().filter(|(key, _)| is_plain(key)) {
            assert_eq!(vm.config[key], *value, "{key}");
        }
        assert_config(&vm, &format!("smbios1=uuid={}", machine.claim().uuid));
        let root = &vm.config["virtio0"];
        assert!(
            root.contains(",discard=on,iothread=1,serial=") && root.ends_with(",size=50G"),
            "{root}"
        );
        assert!(!root.contains("cache"));
        assert_eq!(
            (
                disks_and_seeds(&harness.proxmox).len(),
                count_writes(&harness.proxmox, "/download-url")
            ),
            (before.1.len() + 4, 0)
        );
        machine.delete().await;
        assert_eq!((harness.proxmox.simulator.vms(), disks_and_seeds(&harness.proxmox)), before);
    }
}

#[tokio::test(start_paused = true)]
async fn each_node_uses_its_own_copy_and_one_without_gets_no_machine() {
    let harness = with_template(three_nodes(), "local-lvm", json!({})).await;
    templates::build(
        &harness.proxmox,
        "pve3",
        903,
        "local-lvm",
        json!({"name": "other", "tags": "V1.36.3;k8s;x"}),
    )
    .await;
    until_sampled().await;
    let spec = |cpu| json!({"image": {"template": {"tags": ["k8s", "v1.36.3"]}}, "hardware": {"cpuType": cpu}});
    let mut machines =
        [("a", "host"), ("b", "EPYC")].map(|(name, cpu)| harness.machine(name, spec(cpu)));
    join_all(machines.iter_mut().map(Machine::settle)).await;
    assert_config(&machines[1].vm(), "cpu=cputype=EPYC");
    assert_config(&machines[0].vm(), "cpu=cputype=host");
    for source in ["pve1/qemu/900/clone", "pve3/qemu/903/clone"] {
        assert_eq!(count_writes(&harness.proxmox, source), 1);
    }
    assert_contains(
        harness.machine("c", on("pve2", None, "Auto")).trouble().await,
        "[pve2] has no copy",
    );
}

#[tokio::test(start_paused = true)]
async fn a_template_that_has_moved_is_cloned_on_its_new_node() {
    let harness = with_template(Profile::shared_storage(), "ceph", json!({})).await;
    harness.running("a", on("pve2", None, "Auto")).await;
    harness.admin("POST /nodes/pve1/qemu/900/migrate", json!({"target": "pve3"})).await;
    harness.running("b", on("pve2", None, "Auto")).await;
    assert_eq!(count_writes(&harness.proxmox, "pve3/qemu/900/clone"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_selector_that_fits_none_or_several_is_refused_before_anything_is_claimed() {
    let harness = with_template(three_nodes(), "local-lvm", json!({})).await;
    templates::build(&harness.proxmox, "pve1", 901, "local-lvm", json!({"name": "twin"})).await;
    harness.admin("POST /nodes/pve1/qemu", json!({"vmid": 902, "name": "plain"})).await;
    until_sampled().await;
    let before = writes(&harness.proxmox);
    for (selector, message) in [
        (json!({"name": "none"}), "no template has the name none"),
        (json!({"name": "plain"}), "no template has the name plain"),
        (json!({"vmID": 902}), "VM 902 is the ordinary VM plain, not a template"),
        (
            json!({"vmID": 901, "name": NAME}),
            "VM 901 is the template twin, not a template with the name ubuntu",
        ),
        (json!({"tags": ["k8s"]}), "the templates 900 and 901 both have the tags k8s"),
    ] {
        let mut machine = harness.machine("a", json!({"image": {"template": selector}}));
        assert_contains(machine.trouble().await, message);
        assert_eq!(machine.stored.binding.claim(), None);
    }
    assert_eq!(writes(&harness.proxmox), before);
    harness.running("a", json!({"image": {"template": {"vmID": 901, "name": "twin"}}})).await;
}

#[tokio::test(start_paused = true)]
async fn what_a_token_could_not_strip_is_never_cloned() {
    for (changes, named) in [
        (
            json!({"hookscript": "local:snippets/a.sh"}),
            "its hookscript takes the root@pam password",
        ),
        (json!({"hostpci0": "0000:01:00.0"}), "its hostpci0 takes the root@pam password"),
        (json!({"hostpci0": "mapping=gpu"}), "Mapping.Use on /mapping/pci/gpu"),
        (json!({"sata0": "cdrom,media=cdrom"}), "Sys.Console"),
        (json!({"startup": "order=1"}), "its startup takes Sys.Modify"),
        (json!({"net1": "virtio,bridge=build"}), "SDN.Use on build"),
    ] {
        let harness = with_template(Profile::shared_storage(), "ceph", changes).await;
        for spec in [on("pve2", None, "Auto"), on("pve1", None, "Linked")] {
            assert_contains(harness.machine("a", spec).trouble().await, named);
        }
        assert_eq!(harness.running("b", by_name("Auto")).await.vm().node, "pve1");
        assert_eq!(clones(&harness), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_linked_clone_that_cannot_be_made_is_named_with_the_cause() {
    let mut thick = Profile::shared_storage();
    thick.storages[1].kind = StorageKind::Lvm;
    let harness = with_template(thick, "local-lvm", json!({})).await;
    let trouble = async |spec| harness.machine("a", spec).trouble().await;
    assert_contains(
        trouble(by_name("Linked")).await,
        "storage local-lvm cannot make linked clones",
    );
    assert_contains(
        trouble(on("pve1", Some("ceph"), "Linked")).await,
        "stays on its template's storage local-lvm",
    );
    harness.running("b", by_name("Auto")).await;

    for privilege in ["VM.Clone", "VM.Config.Cloudinit"] {
        let harness = with_template(three_nodes(), "local-lvm", json!({})).await;
        revoke(&harness.proxmox, privilege);
        assert_contains(harness.machine("a", by_name("Linked")).trouble().await, privilege);
    }
}

#[tokio::test(start_paused = true)]
async fn a_clone_that_its_host_has_started_is_replaced_and_never_counts_as_running() {
    let harness = with_template(
        three_nodes(),
        "local-lvm",
        json!({"bios": "ovmf", "efidisk0": "local-lvm:1,efitype=4m"}),
    )
    .await;
    let mut machine = harness.machine("a", by_name("Auto"));
    machine.until(working(Operation::Create)).await;
    until_sampled().await;
    harness.admin(&format!("POST {}/status/start", machine.path()), Value::Null).await;
    machine.settle().await;
    assert_eq!(clones(&harness).len(), 2);
    assert_config(&machine.vm(), "bios=ovmf cores=2");
    assert_contains(&machine.vm().config["efidisk0"], "efitype=4m");
}

#[tokio::test(start_paused = true)]
async fn a_volume_is_used_on_the_nodes_that_have_it() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let spec = |mode| json!({"image": {"volume": "local:import/mine.qcow2", "cloneMode": mode}});
    let mut machine = harness.machine("a", spec("Full"));
    assert_contains(machine.trouble().await, "no node that answers lists local:import/mine.qcow2");
    let download = json!({"content": "import", "filename": "mine.qcow2", "url": IMAGE_URL});
    harness.admin("POST /nodes/pve3/storage/local/download-url", download).await;
    machine.settle().await;
    assert_eq!(
        [machine.vm().node, harness.running("b", spec("Auto")).await.vm().node],
        ["pve3"; 2]
    );
    assert_eq!((count_writes(&harness.proxmox, "/download-url"), clones(&harness).len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_selector_can_ask_for_no_other_tags_or_for_the_fewest() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    for (node, vmid, tags) in
        [("pve1", 900, "k8s;old;beta"), ("pve1", 901, "k8s;old"), ("pve2", 902, "k8s;new;beta")]
    {
        templates::build(&harness.proxmox, node, vmid, "local-lvm", json!({"tags": tags})).await;
    }
    until_sampled().await;
    let spec =
        |tags: Value, others| json!({"image": {"template": {"tags": tags, "otherTags": others}}});
    for (name, spec) in
        [("a", spec(json!(["k8s"]), "Fewest")), ("b", spec(json!(["OLD", "k8s"]), "None"))]
    {
        assert_contains(&harness.running(name, spec).await.vm().config["virtio0"], "local-lvm:vm-");
    }
    assert_eq!(count_writes(&harness.proxmox, "/901/clone"), 2);
    let trouble = harness.machine("c", spec(json!(["k8s"]), "None")).trouble().await;
    assert_contains(trouble, "the tags k8s and no other tag");
}
