//! What `make release` writes, used from outside the checkout. `make test-release` builds it, and runs these.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use capve_e2e::{Guests, Installed, Management, Settings};
use capve_manifests::VERSION;
use capve_simulator::Server;
use flate2::read::GzDecoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::Archive;
use tokio::process::Command;

use crate::support::{
    assert_contains, assert_nothing_left,
    fixture::{Fixture, GROUP},
    labs, proxmox, three_nodes, writes,
};

const IMAGE: &str = "registry.example/capve:test";

fn built(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

async fn run(command: &mut Command) -> Result<String> {
    let output = command.output().await?;
    ensure!(output.status.success(), "{command:?}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

/// Unpacks the image as a runtime would, checking each digest. Returns its root, and its config.
fn unpack(folder: &Path) -> Result<(PathBuf, Value)> {
    let archive = fs::read(built("dist/capve-image.tar"))?;
    println!("the image has {:.1} MiB", archive.len() as f64 / f64::from(1 << 20));
    assert!(archive.len() <= 20 << 20);
    Archive::new(&archive[..]).unpack(folder.join("layout"))?;
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap();
        let bytes = fs::read(folder.join("layout/blobs").join(digest.replace(':', "/"))).unwrap();
        assert_eq!(format!("sha256:{}", hex::encode(Sha256::digest(&bytes))), digest);
        assert_eq!(descriptor["size"], bytes.len());
        bytes
    };
    let index: Value = serde_json::from_slice(&fs::read(folder.join("layout/index.json"))?)?;
    let manifest: Value = serde_json::from_slice(&blob(&index["manifests"][0]))?;
    for layer in manifest["layers"].as_array().unwrap() {
        Archive::new(GzDecoder::new(&blob(layer)[..])).unpack(folder.join("root"))?;
    }
    Ok((
        folder.join("root"),
        serde_json::from_slice::<Value>(&blob(&manifest["config"]))?["config"].take(),
    ))
}

#[tokio::test]
#[ignore = "needs `make test-release`"]
async fn the_images_entry_point_runs_as_its_user_with_nothing_but_the_image() -> Result<()> {
    let (root, config) = unpack(&labs::folder("image"))?;
    assert_eq!(config["User"], "65532:65532");
    // The one file that a runtime adds, and that name resolution needs.
    fs::write(root.join("etc/hosts"), "127.0.0.1 localhost\n")?;
    let contained = |arguments: &[&str]| {
        let mut command = Command::new("unshare");
        match rustix::process::geteuid().is_root() {
            true => command.args(["--setuid=65532", "--setgid=65532"]),
            false => command.args(["--map-user=65532", "--map-group=65532"]),
        };
        command.arg("--root").arg(&root).arg(config["Entrypoint"][0].as_str().unwrap());
        command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin");
        command
    };
    assert_eq!(run(&mut contained(&["--version"])).await?, format!("capve {}\n", &VERSION[1..]));

    let proxmox = proxmox(three_nodes());
    let server = Server::start(proxmox.simulator.clone(), 0).await?;
    let by_name = proxmox.variables(&server.url().replace("127.0.0.1", "localhost"));
    assert_contains(run(contained(&["check"]).envs(by_name)).await?, "Proxmox is ready");
    let authorities = fs::read_to_string(root.join("etc/ssl/certs/ca-certificates.crt"))?;
    assert!(authorities.matches("BEGIN CERTIFICATE").count() > 100);
    Ok(())
}

#[tokio::test]
#[ignore = "needs `make test-release`"]
async fn cargo_installs_the_command() -> Result<()> {
    let role = run(Command::new(built("installed/bin/capve")).arg("role")).await?;
    assert_contains(role, "pveum user add capve@pve");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs `make test-release`"]
async fn a_moved_release_installs_and_upgrades_with_no_vm_touched() -> Result<()> {
    let folder = labs::folder("release");
    let dist = folder.join("moved");
    run(Command::new("cp").arg("-r").arg(built("dist")).arg(&dist)).await?;
    let checked =
        run(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&dist)).await?;
    assert_eq!(checked.lines().count(), 21, "{checked}");

    let (versions, binaries) = (dist.join("infrastructure-capve"), folder.join("binaries"));
    fs::create_dir(&binaries)?;
    symlink(unpack(&folder)?.0.join("capve"), binaries.join("capve"))?;
    symlink(labs::CAPVE_LAB, binaries.join("capve-lab"))?;
    let components = versions.join(VERSION).join("infrastructure-components.yaml");
    let lab = labs::start_with(Settings {
        checkout: "/nowhere".into(),
        components: Some(components.clone()),
        binaries,
        ..labs::settings("release-lab", Guests::Modelled)
    })
    .await;

    // Its own configuration finds it where it now is, and the components need no variable.
    let mut bare = lab.shell.clone();
    bare.variables.retain(|name, _| name == "CLUSTERCTL_DISABLE_VERSIONCHECK");
    let generate = format!(
        "clusterctl generate provider --infrastructure capve --config {}/clusterctl.yaml",
        dist.display()
    );
    fs::write(
        &components,
        fs::read_to_string(&components)?.replace("name: health\n", "name: moved\n"),
    )?;
    let generated = bare.with([("CAPVE_RELEASE", dist.display())]).run(&generate).await?;
    assert!(generated.contains(&format!("image: {IMAGE}")) && generated.contains("name: moved"));
    fs::copy(built("dist").join(components.strip_prefix(&dist)?), &components)?;

    let manager = lab.start_manager("capve", &[]).await?;
    let fixture = Fixture::on(&lab.shell, "upgrade", proxmox(three_nodes())).await;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({})).await;
    let provider_id = fixture.until_running("a").await["spec"]["providerID"].take();
    let (vms, written) = (fixture.proxmox.simulator.vms(), writes(&fixture.proxmox));

    let next = format!("{}.99", VERSION.rsplit_once('.').unwrap().0);
    run(Command::new("cp").arg("-r").arg(versions.join(VERSION)).arg(versions.join(&next))).await?;
    let newer = fs::read_to_string(&components)?.replace(IMAGE, "registry.example/capve:next");
    fs::write(versions.join(&next).join("infrastructure-components.yaml"), newer)?;
    drop(manager);
    lab.shell
        .run(&format!(
            "clusterctl upgrade apply --infrastructure capve:{next} --wait-providers=false"
        ))
        .await?;
    assert_eq!(
        lab.shell.get("provider infrastructure-capve -n capve-system").await?["version"],
        next
    );
    assert_contains(lab.shell.get("deployments -n capve-system").await?, "capve:next");

    let _manager = lab.start_manager("capve-next", &[]).await?;
    fixture.patch("pxm/a --subresource status", json!({"status": null})).await;
    assert_eq!(fixture.until_running("a").await["spec"]["providerID"], provider_id);
    assert_eq!((fixture.proxmox.simulator.vms(), writes(&fixture.proxmox)), (vms, written));
    fixture.delete("cluster/c").await;
    fixture.until_gone("cluster/c").await;
    assert_nothing_left(&fixture.proxmox);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs `make test-release`"]
async fn the_chart_installs_a_manager_that_works_and_leaves_its_kinds_behind() -> Result<()> {
    let settings = labs::settings("chart", Guests::Modelled);
    let management = Management::start_with(&settings, Installed::Nothing).await?;
    let (shell, chart) = (&management.shell, built(&format!("dist/capve-{}.tgz", &VERSION[1..])));
    let helm = async |line: &str| {
        let mut command = Command::new("helm");
        command.env("HOME", &shell.home).env("KUBECONFIG", &shell.variables["KUBECONFIG"]);
        run(command.args(line.replace("CHART", chart.to_str().unwrap()).split(' '))).await
    };
    let monitoring = "--set monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.release=a";
    helm(&format!("lint --strict CHART {monitoring}")).await?;
    let elsewhere =
        helm(&format!("template capve CHART -n 123 --kube-version 1.33.0 {monitoring}")).await?;
    assert!(!elsewhere.contains("capve-system") && !elsewhere.contains("${CAPVE"));
    let objects: Vec<Value> = serde_saphyr::from_multiple(&elsewhere)?;
    let of_kind = |kind: &str| objects.iter().find(|it| it["kind"] == kind).unwrap();
    assert_eq!(of_kind("ClusterRoleBinding")["subjects"][0]["namespace"], "123");
    assert_eq!(of_kind("PrometheusRule")["spec"]["groups"][0]["name"], "capve");
    assert_eq!(of_kind("PodMonitor")["metadata"]["labels"], json!({"release": "a"}));
    let scrape = &of_kind("PodMonitor")["spec"]["podMetricsEndpoints"][0];
    let container = &of_kind("Deployment")["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["ports"][1], json!({"name": scrape["port"], "containerPort": 8443}));
    assert_contains(&container["args"], r#"address=:8443","--insecure-diagnostics=false""#);
    assert_eq!(scrape["scheme"], "https");
    assert_eq!(
        scrape["authorization"]["credentials"]["name"],
        of_kind("Secret")["metadata"]["name"]
    );
    let insecure = format!("{monitoring},insecureDiagnostics=true");
    let insecure = helm(&format!("template capve CHART --kube-version 1.33.0 {insecure}")).await?;
    assert_contains(&insecure, "--insecure-diagnostics=true");
    assert!(!insecure.contains("scheme: https") && !insecure.contains("capve-metrics-reader"));
    assert_contains(&of_kind("ConfigMap")["data"]["capve.json"], "capve_machines");
    for crd in capve_api::crds() {
        let rendered = objects.iter().find(|it| it["metadata"]["name"] == json!(crd.metadata.name));
        assert_eq!(serde_json::from_value(rendered.unwrap()["spec"].clone()).ok(), Some(crd.spec));
    }

    let values = "--set logFormat=json,replicas=2,extraArgs={--watch-filter=shared},monitoring.dashboard=true";
    helm(&format!("install capve CHART -n capve-system --create-namespace {values}")).await?;
    shell.run("kubectl wait --for=condition=Established crd --all").await?;
    let deployment = shell.get("deployment capve-controller-manager -n capve-system").await?;
    assert_eq!(deployment["spec"]["replicas"], 2);
    assert_eq!(deployment["spec"]["template"]["spec"]["containers"][0]["image"], IMAGE);
    let manager = management.start_manager("capve", &[]).await?;
    assert_contains(fs::read_to_string(&manager.log)?, r#""scope.watch_filter":"shared""#);

    // With no Prometheus Operator here, only the PodMonitor's account can be tried.
    let line = "template capve CHART -n capve-system --kube-version 1.33.0 --set monitoring.podMonitor=true";
    let mut reader: Vec<Value> = serde_saphyr::from_multiple(&helm(line).await?)?;
    reader.retain(|object| object["metadata"]["name"] == "capve-metrics-reader");
    shell.apply(&reader).await?;
    let account = "system:serviceaccount:capve-system:capve-metrics-reader";
    shell.run(&format!("kubectl auth can-i get /metrics --as {account}")).await?;

    let fixture = Fixture::on(shell, "charted", proxmox(three_nodes())).await;
    let server = json!({"endpoint": fixture.server.url(), "secretRef": {"name": "a"}});
    let spec = json!({"sites": [{"name": "a", "serverRef": server}]});
    let vm = fixture.object(&format!("{GROUP}/v1beta1"), "ProxmoxVM", "a", json!({"spec": spec}));
    shell
        .apply(&[
            fixture.object("v1", "Secret", "a", json!({"stringData": fixture.credentials()})),
            vm,
        ])
        .await?;
    fixture.until_reason("pxvm/a", "Ready", "VMRunning").await;

    helm("uninstall capve -n capve-system").await?;
    assert_eq!(shell.list("deployments -A").await?, [Value::Null; 0]);
    assert_eq!(fixture.get("pxvm/a").await["metadata"]["deletionTimestamp"], Value::Null);
    Ok(())
}
