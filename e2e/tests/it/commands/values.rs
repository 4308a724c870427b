//! The template's variables as people type them. Each gives what was meant, or is refused both by
//! `capve check` and by the API server.

use capve_e2e::modelled::Seed;
use serde_json::{Value, json};

use super::Operator;
use crate::{
    faults::machine_harness::{MACHINE, MachineHarness},
    prepared,
    support::{
        assert_config, assert_contains, bases_and_vms, labs, merge, on_paused_clock, three_nodes,
    },
};

async fn generate_with(operator: &mut Operator, name: &'static str, value: &str) -> String {
    let before = operator.variables.clone();
    operator.variables.insert(name, value.to_owned());
    let flavour = if name == "CONTROLPLANE_HOST" { "-dhcp" } else { "" };
    let manifest = operator.generate_from(flavour, 1).await.expect(0, &[]).out;
    operator.variables = before;
    manifest
}

/// The objects of CAPVE's kinds, in the namespace `default`.
fn ours(manifest: &str) -> Vec<Value> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(manifest).unwrap();
    objects.retain(|object| object["kind"].to_string().contains("Proxmox"));
    for object in &mut objects {
        object["metadata"]["namespace"] = json!("default");
    }
    objects
}

async fn dry_run(manifest: &str) -> anyhow::Result<String> {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": ours(manifest)});
    labs::shared()
        .await
        .0
        .shell
        .pipe("kubectl apply --dry-run=server -f -", &list.to_string())
        .await
}

#[tokio::test]
async fn a_value_that_would_mean_something_else_is_refused_by_the_check_and_the_api_server() {
    let mut operator = Operator::stock().await;
    for (name, value, cause) in [
        ("WORKER_DISK", "100", "with a unit"),
        ("CONTROL_PLANE_DISK", "+20", "with a unit"),
        ("WORKER_MEMORY", "16", "too little for a Node"),
        ("WORKER_MEMORY", "016", "too little for a Node"),
        ("CONTROL_PLANE_MEMORY", "+03072", "hardware.memory"),
        ("WORKER_CPU", "0", "hardware.cpu"),
        ("IMAGE_CHECKSUM", "", "checksum"),
        ("IMAGE_CHECKSUM", "sha512:d41d8cd98f00b204e9800998ecf8427e", "checksum"),
        ("IMAGE_URL", "https://images.example/a.qcow2.xz", "compressed"),
        ("CONTROLPLANE_HOST", "192.0.2.10/24", "prefix length"),
        ("CONTROLPLANE_HOST", "https://192.0.2.10", "prefix length"),
        ("CONTROLPLANE_HOST", "192.0.2.10:6443", "prefix length"),
        ("CONTROLPLANE_HOST", "192.0.2", "prefix length"),
        ("PROXMOX_VLAN", "4095", "tag"),
        ("PROXMOX_VLAN", "0x10", "tag"),
        ("PROXMOX_BRIDGE", "vmbr0 vmbr1", "bridge"),
    ] {
        let manifest = generate_with(&mut operator, name, value).await;
        operator.capve("check -f -", &manifest).await.expect(2, &[cause]);
        assert_contains(dry_run(&manifest).await.expect_err(value), cause);
    }
}

#[tokio::test]
async fn the_check_refuses_what_would_fail_only_in_the_guests() {
    let mut operator = Operator::stock().await;
    for (name, value, cause) in [
        ("IP_RANGE", "192.0.2.20-192.0.2.24", "needs 5 and a rollout one more"),
        ("IP_RANGE", "192.0.2.20-59", "the first and the last address"),
        ("IP_RANGE", "192.0.2.0/24", "the first and the last address"),
        ("IP_RANGE", "192.0.2.200-192.0.3.20", "not all in 192.0.2.0/24"),
        ("IP_GATEWAY", "198.51.100.1", "is not in 192.0.2.0/24"),
        ("IP_GATEWAY", "192.0.2.1/24", "no prefix length"),
        ("IP_PREFIX", "255.255.255.0", "such as 24"),
        ("POD_CIDR", "192.0.0.0/16", "overlaps"),
        ("SERVICE_CIDR", "10.0.0.0/8", "overlaps"),
        ("CNI_URL", "cilium", "CNI_URL is malformed"),
        ("NODE_HTTP_PROXY", "socks5://me:hunter2@proxy.example", "NODE_HTTP_PROXY is malformed"),
    ] {
        let manifest = generate_with(&mut operator, name, value).await;
        let ran = operator.capve("check -f -", &manifest).await.expect(2, &[cause]);
        assert!(!ran.errors.contains("hunter2"));
    }
}

#[tokio::test]
async fn memory_in_mib_is_decimal_and_stays_a_number_where_it_can() {
    let mut operator = Operator::stock().await;
    for (typed, written) in [
        ("3072", json!(3072)),
        (" 3072\r", json!(3072)),
        ("03072", json!("03072")),
        (" 003072\n", json!("003072")),
    ] {
        let manifest = generate_with(&mut operator, "WORKER_MEMORY", typed).await;
        let template = ours(&manifest).into_iter().find(|it| it["metadata"]["name"] == "a-md-0");
        assert_eq!(template.unwrap()["spec"]["template"]["spec"]["hardware"]["memory"], written);
        operator.capve("plan -f -", &manifest).await.expect(0, &["3072 MiB"]);
    }
}

/// The config of the VM that is made for `spec`, and its seed.
fn make(spec: Value) -> (capve_simulator::VmSummary, Seed) {
    on_paused_clock(async {
        let (mut harness, _) = prepared::harness(three_nodes());
        harness.machine_spec = spec;
        harness.add_cluster().await;
        harness.add_machine();
        harness.until_true(MACHINE, "Ready").await;
        prepared::until_no_builder(&harness).await;
        let vm = bases_and_vms(&harness.proxmox).1.pop().unwrap();
        let seed = harness
            .proxmox
            .simulator
            .file(&vm.node, vm.config["scsi30"].split(',').next().unwrap());
        (vm, Seed::read(&seed.unwrap()).unwrap())
    })
}

#[tokio::test]
async fn each_usual_spelling_makes_the_vm_that_was_meant() {
    let mut operator = Operator::stock().await;
    let checksum = format!("SHA256:{}", operator.proxmox.image_checksum());
    operator.variables.extend(
        [
            ("WORKER_MEMORY", "8Gi"),
            ("CONTROL_PLANE_MEMORY", "4 GB"),
            ("WORKER_DISK", "100g"),
            ("WORKER_CPU", "010"),
            ("PROXMOX_VLAN", "010"),
            ("IMAGE_CHECKSUM", &checksum),
            ("SSH_AUTHORIZED_KEY", "ssh-ed25519 AAAAC3 me@home\nssh-rsa AAAAB3 me@work"),
        ]
        .map(|(name, value)| (name, value.to_owned())),
    );
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&operator.generate(1).await).unwrap();
    let is_workers = |it: &&mut Value| {
        it["kind"] == "ProxmoxMachineTemplate" && it["metadata"]["name"] == "a-md-0"
    };
    let spec = &mut objects.iter_mut().find(is_workers).unwrap()["spec"]["template"]["spec"];
    spec["networkDevices"][0]["ipv4"] = json!({"address": "dhcp"});
    spec["networkDevices"][0]["macAddr"] = json!("02-00-00-AB-CD-EF");
    merge(
        spec,
        json!({"placement": {"antiAffinity": [{"group": "LB"}]}, "options": {"balloon": "2G"}}),
    );
    let spec = spec.clone();
    let manifest = capve_e2e::documents(&objects);
    operator.capve("check -f -", &manifest).await.expect(0, &[]);
    dry_run(&manifest).await.unwrap();

    let (vm, seed) = tokio::task::spawn_blocking(|| make(spec)).await.unwrap();
    assert_config(&vm, "memory=8192 balloon=2048 cores=10 tags=cluster-c;lb;worker");
    assert_contains(&vm.config["scsi0"], "size=100G");
    assert_contains(vm.config["net0"].to_lowercase(), "02:00:00:ab:cd:ef");
    assert!(vm.config["net0"].split(',').any(|property| property == "tag=10"), "{vm:?}");
    let keys = json!(["ssh-ed25519 AAAAC3 me@home", "ssh-rsa AAAAB3 me@work"]);
    assert_eq!(seed.cloud_config["ssh_authorized_keys"], keys);
}

#[tokio::test(start_paused = true)]
async fn a_root_disk_that_is_smaller_than_its_image_is_reported() {
    for (size, warnings) in [("2G", 1), ("3584M", 0), ("+1G", 0)] {
        let mut harness = MachineHarness::new();
        harness.machine_spec["hardware"]["disk"] = json!(size);
        harness.add_cluster().await;
        harness.add_machine();
        harness.bring_up().await;
        let mut events = harness.server.events(MACHINE);
        events.retain(|(reason, note)| reason == "RootDiskLarger" && note.contains("3584M"));
        assert_eq!(events.len(), warnings, "{size}");
    }
}
