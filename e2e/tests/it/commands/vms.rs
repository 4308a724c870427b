//! `capve vms` lists what is ours, and what no object owns.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
};

use super::{Ran, run};
use crate::support::{driver_harness::DriverHarness, fixture::Fixture, writes};

/// The kind and owner of each item.
fn listed(ran: Ran) -> Vec<String> {
    let items = ran.json()["items"].take();
    let line = |item: &Value| format!("{} {}", item["kind"], item["owner"]).replace('"', "");
    items.as_array().unwrap().iter().map(line).collect()
}

#[tokio::test]
async fn everything_of_ours_is_listed_and_an_orphan_is_what_no_object_claims() {
    let fixture = Fixture::new("census").await;
    let (proxmox, simulator) = (&fixture.proxmox, &fixture.proxmox.simulator);
    let mut variables = proxmox.variables(&fixture.server.url());
    variables.insert("KUBECONFIG", fixture.shell.variables["KUBECONFIG"].clone());
    let capve =
        async |arguments: &str| run(&format!("capve vms {arguments}"), &variables, b"").await;

    fixture.create_cluster().await;
    fixture.create_machine("a", json!({"node": "pve1"})).await;
    fixture.until_running("a").await;
    proxmox.admin("POST /nodes/pve1/qemu", json!({"vmid": 100, "name": "a"})).await.unwrap();
    capve("--orphans").await.expect(0, &["No orphans"]);

    // One of another management cluster, and a copy of ours that someone has made a template.
    DriverHarness::new(proxmox.clone()).running("lost", json!({"node": "pve1", "image": {"cloneMode": "Auto"}, "disks": [{"name": "a", "size": "1G", "keep": true}]})).await;
    let clone = format!("POST {}/clone", fixture.vm_path("a").await);
    proxmox.admin(&clone, json!({"newid": 101})).await.unwrap();
    proxmox.admin("POST /nodes/pve1/qemu/101/template", json!({})).await.unwrap();
    let written = writes(proxmox);
    let (ours, lost) = ("ProxmoxMachine/census/a", "ProxmoxMachine/ns/lost");
    assert_eq!(
        listed(capve("-o json").await.expect(0, &[])),
        [
            format!("vm {ours}"),
            format!("vm {lost}"),
            format!("template {ours}"),
            format!("seed {ours}"),
            format!("seed {lost}"),
            "image null".to_owned(),
            "base tests".to_owned(),
            format!("disk {lost}")
        ]
    );
    assert_eq!(
        listed(capve("--orphans -o json").await.expect(1, &[])),
        [
            format!("vm {lost}"),
            format!("template {ours}"),
            format!("seed {lost}"),
            format!("disk {lost}")
        ]
    );

    simulator.set_online("pve3", false);
    capve("").await.expect(3, &["KIND", lost, "incomplete: pve3 is offline"]);
    assert_eq!(writes(proxmox), written);
    variables.insert("KUBECONFIG", "/missing".into());
    run("capve vms --orphans", &variables, b"").await.expect(3, &["point KUBECONFIG"]);
}

#[tokio::test]
async fn calls_to_kubernetes_go_through_the_proxy_unless_it_is_exempt() {
    let fixture = Fixture::new("proxy").await;
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut variables = fixture.proxmox.variables(&fixture.server.url());
    variables.insert("KUBECONFIG", fixture.shell.variables["KUBECONFIG"].clone());
    variables.insert("HTTPS_PROXY", format!("http://{}", proxy.local_addr().unwrap()));
    let first_line = async move {
        let mut lines = BufReader::new(proxy.accept().await.unwrap().0).lines();
        lines.next_line().await.unwrap().unwrap()
    };
    let (ran, line) = tokio::join!(run("capve vms --orphans", &variables, b""), first_line);
    ran.expect(3, &["point KUBECONFIG"]);
    assert!(line.starts_with("CONNECT 127.0.0.1:"), "{line}");
    assert!(!line.contains(&format!(":{} ", fixture.server.port)), "Proxmox is dialled directly");

    variables.insert("NO_PROXY", "127.0.0.1".into());
    run("capve vms --orphans", &variables, b"").await.expect(0, &["No orphans"]);
}
