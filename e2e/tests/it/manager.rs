//! The flags and the life of `capve manager`.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use anyhow::Context;
use capve_e2e::eventually;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{assert_contains, fixture::Fixture, labs, writes};

#[tokio::test]
async fn a_manager_keeps_to_its_scope_obeys_its_config_logs_json_and_ends_cleanly() {
    let (lab, _) = labs::shared().await;
    let inside = Fixture { filter: "scoped", ..Fixture::new("scoped").await };
    let outside = Fixture { filter: "scoped", ..Fixture::new("unscoped").await };
    let config = labs::folder("manager").join("plugins.yaml");
    fs::write(&config, "filters:\n  MemoryOvercommit:\n    enable: false\n").unwrap();
    let config = format!("--scheduler-plugin-config={}", config.display());
    let flags = ["--namespace=scoped", "--watch-filter=scoped", "--log-format=json", &config];

    outside.create_cluster().await;
    inside.create_cluster().await;
    let [mut unlabelled, _] = inside.machine("unlabelled", json!({}));
    unlabelled["metadata"]["labels"] = json!({});
    inside.shell.apply(&[unlabelled]).await.unwrap();
    let manager = lab.start_manager("capve-scoped", &flags).await.unwrap();
    let larger_than_a_node = json!({"hardware": {"memory": 300 * 1024}, "network": {"ipConfig": {"ip": "192.0.2.5/24"}}});
    inside.create_machine("a", larger_than_a_node).await;
    inside.until_running("a").await;
    assert_eq!(outside.get("pxc/c").await["status"], Value::Null);
    assert_eq!(inside.get("pxm/unlabelled").await["status"], Value::Null);

    let log = fs::read_to_string(&manager.log).unwrap();
    let address = log.split("serving http://").nth(1).unwrap().split('/').next().unwrap();
    let (mut scraper, mut scrape) = (TcpStream::connect(address).unwrap(), String::new());
    scraper.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    scraper.read_to_string(&mut scrape).unwrap();
    assert_contains(&scrape, "\ncapve_leader 1\n");
    assert_contains(&scrape, r#"capve_machines{namespace="scoped",cluster="c","#);

    manager.signal(Signal::TERM).unwrap();
    assert!(
        eventually("the exit", 30, || async { manager.exit_status().context("it runs") })
            .await
            .unwrap()
            .success()
    );
    let log = fs::read_to_string(&manager.log).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["reason"] == "Started" && line["span"]["object"] == "a"),
        "{log}"
    );
    assert!(lines.iter().all(|line| line["level"] != "DEBUG"));

    // A new manager looks at the VM, and finds nothing to write anywhere.
    let (version, written) =
        (inside.get("pxm/a").await["metadata"]["resourceVersion"].take(), writes(&inside.proxmox));
    let reads = || {
        inside
            .proxmox
            .simulator
            .requests()
            .iter()
            .filter(|request| request.path.ends_with("/config"))
            .count()
    };
    let reads_before = reads();
    let manager = lab.start_manager("capve-scoped-again", &flags).await.unwrap();
    eventually("a read", 60, || async {
        (reads() > reads_before).then_some(()).context("none yet")
    })
    .await
    .unwrap();
    manager.signal(Signal::TERM).unwrap();
    eventually("the exit", 30, || async { manager.exit_status().context("it runs") })
        .await
        .unwrap();
    assert_eq!(
        (inside.get("pxm/a").await["metadata"]["resourceVersion"].take(), writes(&inside.proxmox)),
        (version, written)
    );
}

#[test]
fn a_bad_start_names_the_cause() {
    let folder = labs::folder("bad-start");
    fs::write(folder.join("typo.yaml"), "scores: {Randon: {enable: true}}").unwrap();
    for (flag, expected) in [
        (
            "--scheduler-plugin-config=typo.yaml",
            r#"scores has no plugin "Randon"; it has Affinity, Spread, NodeResource, ImageLocality, Random"#,
        ),
        ("--scheduler-plugin-config=missing.yaml", "cannot use the scheduler config missing.yaml"),
        ("--health-addr=nowhere", "expected IP:PORT"),
        ("--log-level=info", "set KUBECONFIG"),
    ] {
        let mut command = Command::new(labs::binaries().join("capve"));
        let output = command
            .args(["manager", flag])
            .env_clear()
            .env("KUBECONFIG", "missing")
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(!output.status.success());
        assert_contains(String::from_utf8_lossy(&output.stderr), expected);
    }
}
