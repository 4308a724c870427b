//! The metrics, and the alerts, dashboard and docs that name them.

use std::{collections::BTreeSet, fs, process::Command, time::Duration};

use capve_e2e::unpacked;
use regex::Regex;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    faults::machine_harness::{MACHINE, MachineHarness},
    support::{assert_contains, fixture::GROUP, labs},
};

fn read(path: &str) -> String {
    fs::read_to_string(labs::checkout().join(path)).unwrap()
}

/// A machine that runs, a VM that is off, and a VM that cannot be made.
async fn busy_scene() -> MachineHarness {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.add_machine();
    for (name, node) in [("off", "pve1"), ("lost", "pve9")] {
        let site = json!({"name": "s", "serverRef": harness.cluster_spec["serverRef"]});
        let spec = json!({"sites": [site], "node": node, "powerState": "Stopped"});
        let vm =
            json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxVM", "spec": spec});
        harness.server.create(&format!("proxmoxvms/{name}"), vm);
    }
    harness.bring_up().await;
    sleep(Duration::from_secs(30)).await;
    harness
}

#[tokio::test(start_paused = true)]
async fn the_metrics_tell_what_happened_and_those_of_an_object_go_with_it() {
    let harness = busy_scene().await;
    let scrape = harness.deployment.scrape();
    for line in [
        r#"capve_machines{namespace="ns",cluster="c",state="running"} 1"#,
        r#"capve_vm_power{namespace="ns",name="off",state="stopped"} 1"#,
        r#"capve_vm_power{namespace="ns",name="off",state="running"} 0"#,
        r#"capve_vm_sync{namespace="ns",name="off",state="InSync"} 1"#,
        r#"capve_faulty_objects{namespace="ns",kind="ProxmoxVM",reason="Unschedulable"} 1"#,
        r#"capve_errors_total{kind="ProxmoxVM",reason="Unschedulable"} 1"#,
        r#"capve_proxmox_requests_total{method="POST",route="/nodes/{node}/qemu",code="2xx"} 2"#,
        r#"capve_proxmox_task_duration_seconds_count{type="qmstart",result="ok"} 1"#,
        r#"capve_provision_duration_seconds_count{kind="ProxmoxMachine"} 1"#,
    ] {
        assert_contains(&scrape, &format!("\n{line}\n"));
    }
    assert_eq!(scrape.matches("\ncapve_faulty_objects{").count(), 1, "{scrape}");
    assert!(!scrape.contains("pve2") && !scrape.contains("UPID"), "a label is not bounded");

    for name in [MACHINE, "proxmoxvms/off", "proxmoxvms/lost"] {
        harness.server.delete(name);
        harness.until_gone(name).await;
    }
    sleep(Duration::from_secs(1)).await;
    assert!(!harness.deployment.scrape().contains("namespace="));
}

/// Those of the alerts and of the dashboard.
fn queries() -> Vec<String> {
    let alerts: Value = serde_saphyr::from_str(&read("config/monitoring/alerts.yaml")).unwrap();
    let dashboard: Value = serde_json::from_str(&read("config/monitoring/dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["targets"].as_array().unwrap());
    let all = alerts["groups"][0]["rules"].as_array().unwrap().iter().chain(targets);
    all.map(|it| it["expr"].as_str().unwrap().replace("$__rate_interval", "5m")).collect()
}

fn captures<'a>(pattern: &str, text: &'a str) -> BTreeSet<&'a str> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|it| it.get(1).unwrap().as_str()).collect()
}

fn promtool(arguments: &[&str], input: &str) {
    let (Some(programs), folder) = (unpacked::programs(), labs::folder("promtool")) else { return };
    fs::write(folder.join("input"), input).unwrap();
    let mut command = Command::new(programs.join("promtool"));
    command
        .args(arguments)
        .current_dir(&folder)
        .stdin(fs::File::open(folder.join("input")).unwrap());
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[tokio::test(start_paused = true)]
async fn every_query_is_sound_and_names_only_metrics_and_labels_that_exist() {
    let scrape = busy_scene().await.deployment.scrape();
    for query in queries() {
        let groups = captures(r"by \(([^)]*)\)", &query).into_iter().flat_map(|it| it.split(", "));
        let labels = Vec::from_iter(groups.chain(captures(r#"(\w+)=~?""#, &query)));
        for metric in captures(r"(capve_\w+)", &query) {
            let series = scrape.lines().find(|line| line.split(['{', ' ']).next() == Some(metric));
            labels
                .iter()
                .for_each(|label| assert_contains(series.expect(&query), &format!("{label}=")));
            assert!(series.is_some(), "{query}");
        }
    }
    assert_eq!(
        captures(r"\| `(capve_\w+)`", &read("docs/operations.md")),
        captures(r"# TYPE (\w+)", &scrape)
    );

    promtool(&["check", "metrics"], &scrape);
    let rules = Value::from_iter(
        queries()
            .iter()
            .zip(0..)
            .map(|(query, n)| json!({"record": format!("q{n}"), "expr": query})),
    );
    promtool(
        &["check", "rules", "input"],
        &json!({"groups": [{"name": "all", "rules": rules}]}).to_string(),
    );
    promtool(
        &["test", "rules", labs::checkout().join("e2e/tests/alerts.yaml").to_str().unwrap()],
        "",
    );
}
