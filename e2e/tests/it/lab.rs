//! The lab's own promise: however it ends, it leaves its logs and no process.

use std::{fs, path::Path};

use anyhow::{Context, ensure};
use capve_e2e::eventually;
use tokio::process::Command;

use crate::support::labs;

/// The programs whose working folder is inside `folder`.
fn processes_in(folder: &Path) -> Vec<String> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let inside = processes.filter(|process| {
        fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd.starts_with(folder))
    });
    inside.filter_map(|process| fs::read_to_string(process.join("comm")).ok()).collect()
}

#[tokio::test]
async fn a_lab_that_is_killed_while_it_starts_leaves_its_logs_and_no_process() {
    for victim in ["the command", "the lab"] {
        let checkout = labs::copy_of_checkout(&victim.replace(' ', "-"));
        let mut up = Command::new(labs::CAPVE_LAB)
            .arg("up")
            .current_dir(&checkout)
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap();
        let api_server_runs = || async {
            processes_in(&checkout)
                .contains(&"kube-apiserver\n".into())
                .then_some(())
                .context("none yet")
        };
        eventually("an API server", 900, api_server_runs).await.unwrap();

        if victim == "the command" {
            up.kill().await.unwrap();
        } else {
            let pid = fs::read_to_string(checkout.join(".lab/pid")).unwrap().parse().unwrap();
            rustix::process::kill_process(
                rustix::process::Pid::from_raw(pid).unwrap(),
                rustix::process::Signal::KILL,
            )
            .unwrap();
            assert!(!up.wait().await.unwrap().success());
        }
        let all_gone = || async {
            ensure!(processes_in(&checkout).is_empty(), "{:?} still run", processes_in(&checkout));
            Ok(())
        };
        eventually("the end", 60, all_gone).await.unwrap();
        assert!(checkout.join(".lab/logs/etcd.log").exists());
    }
}
