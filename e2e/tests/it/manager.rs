//! The flags and the life of `capve manager`.

use std::{fs, net::TcpStream, process::Command};

use anyhow::Context;
use capve_e2e::{Process, eventually};
use regex::Regex;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{assert_contains, fixture::Fixture, labs, writes};

const ANY_PORT: &str = "--diagnostics-address=127.0.0.1:0";

/// The URL at which `manager` has said that it serves its metrics.
fn metrics_url(manager: &Process) -> reqwest::Url {
    let log = fs::read_to_string(&manager.log).unwrap();
    Regex::new("serving (.*?/metrics)").unwrap().captures(&log).unwrap()[1].parse().unwrap()
}

/// The status and the body of the answer to a request with `token`, or with none if that is empty.
async fn get_metrics(manager: &Process, token: &str) -> (u16, String) {
    let client = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true);
    let mut request = client.build().unwrap().get(metrics_url(manager));
    if !token.is_empty() {
        request = request.bearer_auth(token.trim());
    }
    let answer = request.send().await.unwrap();
    (answer.status().as_u16(), answer.text().await.unwrap())
}

#[tokio::test]
async fn the_metrics_go_only_to_those_whom_kubernetes_allows() -> anyhow::Result<()> {
    let (lab, _) = labs::shared().await;
    let fixture = Fixture::new("scraped").await;
    let manager = lab.start_manager("capve-scraped", &["--watch-filter=scraped", ANY_PORT]).await?;
    let url = metrics_url(&manager);
    assert_eq!(url.scheme(), "https");
    let _silent_client = TcpStream::connect(url.authority())?;
    fixture.kubectl("create serviceaccount scraper").await;
    let token = fixture.kubectl("create token scraper --duration 2h").await;
    let foreign = fixture.kubectl("create token scraper --audience vault").await;

    for wrong in ["", "nonsense", &foreign] {
        assert_eq!(get_metrics(&manager, wrong).await.0, 401, "{wrong}");
    }
    let (status, advice) = get_metrics(&manager, &token).await;
    assert_eq!(status, 403);
    assert_contains(advice, "system:serviceaccount:scraped:scraper needs a ClusterRole");

    // By way of a group, which the review must therefore pass on.
    fixture.kubectl("create clusterrole scraper --verb get --non-resource-url /metrics").await;
    let binding = "scraper --clusterrole scraper --group system:serviceaccounts:scraped";
    fixture.kubectl(&format!("create clusterrolebinding {binding}")).await;
    let until_status = async |expected: u16| {
        let attempt = || async {
            let (status, body) = get_metrics(&manager, &token).await;
            anyhow::ensure!(status == expected, "{status}: {body}");
            Ok(body)
        };
        eventually("the binding to count", 60, attempt).await
    };
    assert_contains(until_status(200).await?, "capve_leader");
    fixture.kubectl("delete clusterrolebinding scraper").await;
    until_status(403).await?;
    assert!(!fs::read_to_string(&manager.log)?.contains(token.trim()));
    Ok(())
}

#[tokio::test]
async fn a_manager_keeps_to_its_scope_obeys_its_config_logs_json_and_ends_cleanly() {
    let (lab, _) = labs::shared().await;
    let inside = Fixture { filter: "scoped", ..Fixture::new("scoped").await };
    let outside = Fixture { filter: "scoped", ..Fixture::new("unscoped").await };
    let config = labs::folder("manager").join("plugins.yaml");
    fs::write(&config, "filters:\n  MemoryOvercommit:\n    enable: false\n").unwrap();
    let config = format!("--scheduler-plugin-config={}", config.display());
    let flags = [
        "--namespace=scoped",
        "--watch-filter=scoped",
        "--log-format=json",
        &config,
        ANY_PORT,
        "--insecure-diagnostics",
    ];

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

    let (_, scrape) = get_metrics(&manager, "").await;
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
        ("--insecure-diagnostics", "--diagnostics-address"),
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
