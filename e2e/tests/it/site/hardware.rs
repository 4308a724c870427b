use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left, proxmox,
    rig::{self, Rig},
    three_nodes, writes,
};

/// Every hardware and option field that a token may set, with each flag set to `flag`.
pub fn every_option(flag: bool) -> Value {
    json!({
        "hardware": {
            "cpu": 3, "sockets": 2, "cpuType": "host", "cpuLimit": 0, "memory": 2048, "disk": "+1.5G", "bios": "seabios",
            "networkDevice": {
                "model": "e1000", "bridge": "vmbr0", "firewall": flag, "linkDown": flag, "macAddr": "02:AA:00:00:00:01",
                "mtu": 1400, "queues": 0, "rate": "12.5", "tag": 7, "trunks": [10, 20],
            },
        },
        "options": {
            "acpi": flag, "balloon": 0, "description": "mine; a=b&c", "kvm": flag, "localTime": flag, "numa": flag,
            "onBoot": flag, "osType": "other", "protection": flag, "reboot": flag, "shares": 0, "tablet": flag,
            "tags": ["k8s", "a;b"], "template": false, "timeDriftFix": flag, "vcpus": 4,
        },
    })
}

pub fn root_options() -> Value {
    json!({"options": {"arch": "x86_64", "hugePages": 0, "keepHugePages": false, "vmGenerationID": "0"}})
}

#[track_caller]
fn assert_config(config: &std::collections::BTreeMap<String, String>, expected: &str) {
    for (key, value) in expected.split_whitespace().filter_map(|pair| pair.split_once('=')) {
        assert_eq!(config.get(key).map(String::as_str), Some(value), "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_spec_gets_the_documented_defaults() {
    let machine = Rig::new(proxmox(three_nodes())).running("a", json!({})).await;
    let config = machine.vm().config;
    assert_config(
        &config,
        "name=a cores=2 memory=4096 cpu=cputype=x86-64-v2-AES scsihw=virtio-scsi-single ostype=l26",
    );
    assert_config(
        &config,
        &format!("onboot=1 agent=1 serial0=socket smbios1=uuid={}", machine.claim().uuid),
    );
    assert!(
        config["net0"].starts_with("virtio=02:")
            && config["net0"].ends_with(",bridge=vmbr0,firewall=1")
    );
    assert_eq!(config["description"], "capve-owner: ProxmoxMachine/ns/a");
}

#[tokio::test(start_paused = true)]
async fn every_field_reaches_the_vm_false_and_zero_included() {
    for flag in [false, true] {
        let rig = Rig::new(proxmox(three_nodes()));
        let mut machine = rig.running("a", every_option(flag)).await;
        let (config, f) = (machine.vm().config, u8::from(flag));
        assert_config(
            &config,
            "cores=3 sockets=2 cpu=cputype=host cpulimit=0 memory=2048 bios=seabios",
        );
        assert_config(&config, "balloon=0 ostype=other shares=0 tags=a;b;k8s vcpus=4");
        assert_config(
            &config,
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
        assert_nothing_left(&rig.proxmox);
    }
}

#[tokio::test(start_paused = true)]
async fn root_only_keys_work_with_roots_password_and_are_refused_by_name_with_a_token() {
    let proxmox = proxmox(three_nodes());
    let mut machine = Rig::new(proxmox.clone()).machine("a", root_options());
    assert_contains(machine.trouble().await, "arch, hugepages, keephugepages, vmgenid");
    assert_eq!((writes(&proxmox).len(), machine.stored.record.claim()), (0, None));

    machine.restart_in(&Rig::with_credentials(rig::root(&proxmox), proxmox));
    machine.settle().await;
    assert_config(&machine.vm().config, "arch=x86_64 hugepages=any keephugepages=0 vmgenid=0");
}
