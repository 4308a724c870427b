//! The safety rules with real processes that are killed, frozen, restarted and moved.

use std::{collections::BTreeSet, time::Instant};

use anyhow::{Context, Result, ensure};
use capve_e2e::{Guests, Lab, Process, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left, count_writes, disks_and_seeds,
    fixture::{Fixture, GROUP, WAIT_TIMEOUT, condition},
    inject, labs, pools, proxmox, three_nodes, writes,
};

const MACHINES: usize = 20;

fn leads(manager: &Process) -> bool {
    std::fs::read_to_string(&manager.log).unwrap().contains(" leading ")
}

async fn until(what: &str, holds: impl Fn() -> bool) {
    eventually(what, WAIT_TIMEOUT, || async { holds().then_some(()).context("not yet") })
        .await
        .unwrap();
}

/// Kills the leader, and waits until the standby leads.
async fn depose(leader: &Process, standby: &Process) {
    assert!(!leads(standby));
    leader.signal(Signal::KILL).unwrap();
    let killed = Instant::now();
    until("the standby to lead", || leads(standby)).await;
    println!("the standby led after {:.1?}", killed.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_machines_come_and_go_through_killed_leaders_and_a_restarted_api_server()
-> Result<()> {
    let lab = labs::start("processes", Guests::Modelled).await;
    let fixture = Fixture::on(&lab.shell, "scale", proxmox(three_nodes())).await;
    let first = lab.start_manager("capve-1", &[]).await?;
    until("a leader", || leads(&first)).await;
    let second = lab.start_manager("capve-2", &[]).await?;
    let lease = lab.shell.get("lease capve-manager -n capve-system").await?;
    assert_eq!(lease["spec"]["leaseDurationSeconds"], 15);

    // Slow tasks keep the work going until the kill, however slow this machine is.
    fixture.create_cluster().await;
    inject(&fixture.proxmox, "/qemu$|/shutdown", u32::MAX, capve_simulator::Effect::SlowTask(8));
    let machine = |index| {
        fixture.machine(
            &format!("m{index}"),
            json!({"network": {"ipConfig": {"ip": format!("192.0.2.{}/24", index + 1)}}}),
        )
    };
    let objects: Vec<_> = (0..MACHINES).flat_map(machine).collect();
    let kill = async {
        until("some VMs", || count_writes(&fixture.proxmox, "/qemu") >= 5).await;
        assert!(count_writes(&fixture.proxmox, "/start") < MACHINES);
        depose(&first, &second).await;
    };
    tokio::join!(lab.shell.apply(&objects), kill).0?;
    for index in 0..MACHINES {
        fixture.until_running(&format!("m{index}")).await;
    }
    let provider_ids: BTreeSet<_> = lab
        .shell
        .list("pxm -n scale")
        .await?
        .iter()
        .map(|machine| machine["spec"]["providerID"].as_str().map(String::from))
        .collect();
    let vms = fixture.proxmox.simulator.vms();
    assert_eq!(
        vms.iter()
            .map(|vm| Some(vm.config["smbios1"].replace("uuid=", "proxmox://")))
            .collect::<BTreeSet<_>>(),
        provider_ids
    );
    assert_eq!((vms.len(), disks_and_seeds(&fixture.proxmox).len()), (MACHINES, 2 * MACHINES));

    let written = writes(&fixture.proxmox);
    lab.restart_api_server().await?;
    // If the restart outlasted the lease, the leader has stopped, and its Deployment would start another.
    let third = lab.start_manager("capve-3", &[]).await?;
    fixture.patch("pxm/m0 --subresource status", json!({"status": null})).await;
    fixture.until_running("m0").await;
    assert_eq!(writes(&fixture.proxmox), written);
    // Whether or not it has, the third is to lead from here on.
    drop(second);
    until("the third to lead", || leads(&third)).await;
    let fourth = lab.start_manager("capve-4", &[]).await?;

    let kill = async {
        until("some shutdowns", || count_writes(&fixture.proxmox, "/shutdown") >= 5).await;
        assert!(!fixture.proxmox.simulator.vms().is_empty());
        depose(&third, &fourth).await;
    };
    tokio::join!(fixture.delete("machines --all"), kill);
    fixture.until_gone("pxm").await;
    assert_nothing_left(&fixture.proxmox);
    Ok(())
}

#[tokio::test]
async fn a_leader_that_was_frozen_past_its_lease_writes_nothing_and_exits() -> Result<()> {
    let (lab, _) = labs::shared().await;
    let fixture = Fixture { filter: "frozen", ..Fixture::new("frozen").await };
    let frozen = lab.start_manager("capve-frozen", &["--watch-filter=frozen"]).await?;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({})).await;
    fixture.until_running("a").await;

    frozen.signal(Signal::STOP)?;
    let standby = lab.start_manager("capve-standby", &["--watch-filter=frozen"]).await?;
    until("the standby to lead", || leads(&standby)).await;
    // With the new leader frozen in turn, any write would be the old one's.
    standby.signal(Signal::STOP)?;
    fixture.delete("pxm/a").await;
    let written = writes(&fixture.proxmox);
    frozen.signal(Signal::CONT)?;
    until("the old leader to exit", || {
        frozen.exit_status().is_some_and(|status| !status.success())
    })
    .await;
    assert_eq!(writes(&fixture.proxmox), written);
    Ok(())
}

#[tokio::test]
async fn status_writes_that_fail_until_a_restart_make_no_second_vm() -> Result<()> {
    let (lab, _) = labs::shared().await;
    let fixture = Fixture { filter: "no-status", ..Fixture::new("no-status").await };
    let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["proxmoxmachines/status"], "operations": ["UPDATE"]});
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": "no-status"}});
    let policy = json!({"matchConstraints": {"resourceRules": [rule], "namespaceSelector": here}, "validations": [{"expression": "false"}]});
    let objects = [("Policy", policy), ("PolicyBinding", json!({"policyName": "no-status", "validationActions": ["Deny"]}))].map(|(kind, spec)| {
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": format!("ValidatingAdmission{kind}"), "metadata": {"name": "no-status"}, "spec": spec})
    });
    lab.shell.apply(&objects).await?;
    let manager = lab.start_manager("capve-no-status", &["--watch-filter=no-status"]).await?;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({})).await;
    let refusals =
        || std::fs::read_to_string(&manager.log).unwrap().matches("reconcile failed").count();
    // No VM is made while the claim cannot get its second copy.
    until("five refusals", || refusals() >= 5).await;

    drop(manager);
    lab.shell.run("kubectl delete validatingadmissionpolicybinding no-status").await?;
    let _manager =
        lab.start_manager("capve-no-status-again", &["--watch-filter=no-status"]).await?;
    fixture.until_running("a").await;
    assert_eq!(
        (count_writes(&fixture.proxmox, "/qemu"), fixture.proxmox.simulator.vms().len()),
        (1, 1)
    );
    Ok(())
}

/// The provider IDs, VMIDs and addresses of a lab's two machines, once they are all there.
async fn at_home(lab: &Lab) -> Result<Vec<Value>> {
    let attempt = || async {
        let (machines, ours) =
            (lab.shell.list("machines").await?, lab.shell.list("proxmoxmachines").await?);
        ensure!(
            machines.len() == 2
                && machines.iter().all(|machine| machine["status"]["phase"] == "Running")
        );
        for kind in ["Ready", "Reconciled", "AddressesKnown", "Bootstrapped"] {
            ensure!(
                ours.iter().all(|machine| condition(machine, kind)["status"] == "True"),
                "{kind}"
            );
        }
        ensure!(
            lab.shell.get("cluster moved").await?["status"]["initialization"]["controlPlaneInitialized"]
                == true
        );
        Ok(ours
            .iter()
            .map(|machine| {
                json!([
                    machine["spec"]["providerID"],
                    machine["status"]["vmID"],
                    machine["status"]["addresses"]
                ])
            })
            .collect())
    };
    eventually("two settled machines", WAIT_TIMEOUT, attempt).await
}

/// The `ipam` flavour with its pools and an instance type, and a second NIC on DHCP for each machine.
async fn cluster_on_pools(lab: &Lab) -> Result<Vec<Value>> {
    let shell = lab.shell.clone().with([
        ("IP_POOL_NAME", "machines"),
        ("CONTROLPLANE_POOL_NAME", "endpoints"),
        ("NAME_SERVERS", "192.0.2.53"),
    ]);
    let generated =
        shell.run("clusterctl generate cluster moved --flavor ipam --worker-machine-count 1");
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&generated.await?)?;
    let lists =
        objects.iter_mut().filter_map(|is| is.pointer_mut("/spec/template/spec/networkDevices"));
    for devices in lists.filter_map(Value::as_array_mut) {
        devices.push(json!({"name": "eth1", "ipv4": {"address": "dhcp"}}));
    }
    let templates = objects.iter_mut().filter(|is| is["kind"] == "ProxmoxMachineTemplate");
    templates
        .for_each(|template| template["spec"]["template"]["spec"]["instanceType"] = json!("small"));
    objects.push(json!({
        "apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxInstanceType",
        "metadata": {"name": "small"}, "spec": {"sockets": 2},
    }));
    let addresses = ["192.0.2.20", "192.0.2.21", "192.0.2.22"];
    objects.push(pools::pool("machines", json!({"addresses": addresses, "prefix": 24})));
    objects.push(pools::pool("endpoints", json!({"addresses": ["127.0.0.1"], "prefix": 8})));
    Ok(objects)
}

#[tokio::test(flavor = "multi_thread")]
async fn clusterctl_moves_a_cluster_away_and_back_with_its_addresses_and_no_write_to_proxmox()
-> Result<()> {
    let (home, away) = tokio::join!(
        labs::start("move-home", Guests::Modelled),
        labs::start("move-away", Guests::Modelled)
    );
    let _managers =
        [home.start_manager("capve", &[]).await?, away.start_manager("capve", &[]).await?];
    home.shell.apply(&cluster_on_pools(&home).await?).await?;
    let vm = "kubectl wait pxvm/v --for condition=Reconciled --timeout 10m";
    let cluster = home.shell.get("proxmoxcluster moved").await?;
    let spec =
        json!({"sites": [{"name": "a", "identityRef": {"name": "team"}}], "powerState": "Stopped"});
    home.shell.apply(&crate::support::identity_for(&home.shell, "team", "default")).await?;
    let object = json!({"apiVersion": cluster["apiVersion"], "kind": "ProxmoxVM", "metadata": {"name": "v"}, "spec": spec});
    home.shell.apply(&[object]).await?;
    home.shell.run(vm).await?;
    let (before, written) = (at_home(&home).await?, writes(&home.proxmox));

    for seed in
        crate::rendered::delivered_seeds(&home).iter().filter(|seed| seed.runs("kubeadm init"))
    {
        let kube_vip = seed.file("/etc/kubernetes/manifests/kube-vip.yaml").unwrap();
        assert_contains(kube_vip, r#"value: "127.0.0.1""#);
    }
    let addresses = before.iter().map(|machine| machine[2][1]["address"].as_str().unwrap());
    // The builder of their image has had one of the pool's three for a while.
    let mut unused = vec!["192.0.2.20", "192.0.2.21", "192.0.2.22"];
    addresses.for_each(|address| unused.retain(|other| *other != address));
    assert_eq!(unused.len(), 1, "{before:?}");

    for (from, to) in [(&home, &away), (&away, &home)] {
        from.shell
            .run(&format!("clusterctl move --to-kubeconfig {}", to.shell.variables["KUBECONFIG"]))
            .await?;
        assert_eq!(at_home(to).await?, before);
        to.shell.run(vm).await?;
        assert_eq!(to.shell.get("proxmoxinstancetype small").await?["spec"]["sockets"], 2);
        assert_eq!(to.shell.list("ipaddressclaims").await?.len(), 3);
        assert_eq!(from.shell.run("kubectl get cluster-api,secrets -o name").await?, "");
        // The identity is copied, and stays for the namespaces that do.
        for lab in [from, to] {
            lab.shell.run("kubectl wait pxid/team --for condition=Ready --timeout 10m").await?;
            let secret = lab.shell.get("secret team -n capve-system").await?;
            assert!(secret["metadata"]["deletionTimestamp"].is_null());
        }
    }
    assert_eq!(writes(&home.proxmox), written);
    home.shell.run("kubectl delete cluster/moved pxvm/v --timeout 10m").await?;
    assert_nothing_left(&home.proxmox);
    eventually("the addresses to be free", WAIT_TIMEOUT, || async {
        ensure!(
            home.shell.list("ipaddressclaims,ipaddresses.ipam.cluster.x-k8s.io").await?.is_empty()
        );
        Ok(())
    })
    .await
}
