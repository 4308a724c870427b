//! The real cloud-init, netplan and kubeadm judge what reaches a guest, without booting one.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::ensure;
use capve_e2e::{Guests, Lab, eventually, modelled::Seed, tools, validators};
use serde_json::{Value, json};

use crate::support::{fixture::Fixture, labs};

/// Its comment could be taken for YAML, so it needs the quotes that the docs ask for.
const SSH_KEY: &str = r#"ssh-ed25519 AAAA HOME\me: "work", [old] #2"#;
const SCHEMA: &str =
    "root/usr/lib/python3/dist-packages/cloudinit/config/schemas/schema-cloud-config-v1.json";
const INSTALLER: &str = include_str!("../../../templates/src/install-kubernetes.sh");

/// The folder with cloud-init and netplan. Without them the test is skipped, loudly, and never in CI.
fn validators() -> Option<PathBuf> {
    validators::ensure()
        .inspect_err(|error| {
            assert!(std::env::var_os("CI").is_none(), "{error}");
            // Unlike `eprintln!`, this is not captured.
            let _ = writeln!(
                std::io::stderr(),
                "\n*** SKIPPED: cloud-init and netplan have checked NOTHING: {error} ***\n"
            );
        })
        .ok()
}

/// Runs `program` in a new folder that holds `text` as the file `input`. Fails with all that it printed.
fn judge(program: &Path, arguments: &str, text: &str) -> Result<PathBuf, String> {
    let folder = labs::folder(&format!("judged/{}", uuid::Uuid::new_v4()));
    fs::write(folder.join("input"), text).unwrap();
    run(program, arguments, &folder)
        .map_err(|said| format!("{said}\nin {}", folder.display()))
        .map(|()| folder)
}

fn run(program: &Path, arguments: &str, folder: &Path) -> Result<(), String> {
    let output =
        Command::new(program).args(arguments.split(' ')).current_dir(folder).output().unwrap();
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

fn check_cloud_config(validators: &Path, text: &str) -> Result<(), String> {
    judge(&validators.join("cloud-init"), "schema --config-file input", text).map(drop)
}

/// cloud-init turns it into netplan's file, as in a guest, and netplan into networkd's, which is returned.
fn check_network(validators: &Path, config: &Value) -> Result<String, String> {
    let convert = "devel net-convert --network-data input --kind yaml --distro ubuntu --output-kind netplan --directory root";
    let folder = judge(&validators.join("cloud-init"), convert, &config.to_string())?;
    run(&validators.join("netplan"), "generate --root-dir root", &folder)?;
    Ok(fs::read_to_string(folder.join("root/run/systemd/network/10-netplan-eth0.network")).unwrap())
}

fn check_kubeadm(text: &str) -> Result<(), String> {
    // With no address in the file, kubeadm takes that of this machine's default route, if there is one.
    let text = text.replace(
        "localAPIEndpoint:\n    bindPort",
        "localAPIEndpoint:\n    advertiseAddress: 192.0.2.5\n    bindPort",
    );
    let text = text.replace(
        "localAPIEndpoint:\n  bindPort",
        "localAPIEndpoint:\n  advertiseAddress: 192.0.2.5\n  bindPort",
    );
    judge(&tools::kubernetes_program("kubeadm").unwrap(), "config validate --config input", &text)
        .map(drop)
}

fn assert_cloud_init_accepts(validators: &Path, seed: &Seed) -> String {
    let merged = format!("#cloud-config\n{}", Value::Object(seed.cloud_config.clone()));
    for text in seed.parts.iter().chain([&merged]) {
        check_cloud_config(validators, text).unwrap();
    }
    // Older releases of the schema let any top-level key pass, a misspelt one too.
    let schema = fs::read_to_string(validators.join(SCHEMA)).unwrap();
    for key in seed.cloud_config.keys().filter(|key| *key != "manual_cache_clean") {
        assert!(schema.contains(&format!("\"{key}\": {{")), "cloud-init does not know {key}");
    }
    check_network(validators, &seed.network_config).unwrap()
}

pub fn assert_kubeadm_accepts(seeds: &[Seed], count: usize) {
    assert_eq!(seeds.len(), count);
    for seed in seeds {
        let config = seed
            .file("/run/kubeadm/kubeadm.yaml")
            .or(seed.file("/run/kubeadm/kubeadm-join-config.yaml"));
        check_kubeadm(config.unwrap()).unwrap();
    }
}

/// The seeds that the lab's modelled guests have found in their drives.
pub fn delivered_seeds(lab: &Lab) -> Vec<Seed> {
    let files = fs::read_dir(lab.folder.join("seeds")).unwrap().flatten();
    files.map(|file| Seed::read(&fs::read(file.path()).unwrap()).unwrap()).collect()
}

#[test]
fn the_judges_can_say_no() {
    assert!(check_kubeadm("apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.36.0\ncolour: red\n").is_err());
    let Some(validators) = validators() else { return };
    assert!(check_cloud_config(&validators, "#cloud-config\nruncmd: 1\n").is_err());
    assert!(check_network(&validators, &json!({"version": 2, "ethernets": {"eth0": {"dhcp4": true, "dhcp-identifier": "colour"}}})).is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn what_every_template_generates_is_accepted() -> anyhow::Result<()> {
    let names = fs::read_dir(labs::checkout().join("templates"))?
        .flatten()
        .map(|file| file.file_name().to_string_lossy().into_owned());
    for name in names.filter(|name| name.starts_with("cluster-template")) {
        let lab = labs::start(&name, Guests::Modelled).await;
        let _manager = lab.start_manager("capve", &[]).await?;
        let shell = lab.shell.clone().with([("SSH_AUTHORIZED_KEY", format!("'{SSH_KEY}'"))]);
        let flavor = name
            .strip_prefix("cluster-template-")
            .map(|rest| format!("--flavor {}", rest.trim_end_matches(".yaml")));
        let generate = format!(
            "clusterctl generate cluster a --worker-machine-count 1 {}",
            flavor.unwrap_or_default()
        );
        shell.pipe("kubectl apply -f -", &shell.run(&generate).await?).await?;
        eventually("two Nodes", 600, || async {
            ensure!(
                shell
                    .list("machines")
                    .await?
                    .iter()
                    .filter(|machine| machine["status"]["phase"] == "Running")
                    .count()
                    == 2
            );
            Ok(())
        })
        .await?;

        let seeds = delivered_seeds(&lab);
        assert_kubeadm_accepts(&seeds, 2);
        for seed in &seeds {
            assert_eq!(seed.cloud_config["ssh_authorized_keys"], json!([SSH_KEY]));
            let installer = seed.file("/var/lib/capve/install-kubernetes.sh");
            assert_eq!(installer.map(str::trim), Some(INSTALLER.trim()));
        }
        for (validators, seed) in validators()
            .iter()
            .flat_map(|validators| seeds.iter().map(move |seed| (validators, seed)))
        {
            assert!(assert_cloud_init_accepts(validators, seed).contains("ClientIdentifier=mac"));
        }
    }
    Ok(())
}

fn every_user_field() -> Value {
    let user = json!({
        "name": "a", "expiredate": "2030-12-31", "gecos": "A é", "groups": ["adm"], "homedir": "/home/a", "inactive": 5,
        "lock_passwd": false, "no_create_home": false, "no_log_init": true, "no_user_group": false, "passwd": "$6$x",
        "primary_group": "a", "selinux_user": "staff_u", "shell": "/bin/sh", "ssh_authorized_keys": ["k"],
        "ssh_import_id": ["gh:a"], "sudo": ["ALL=(ALL) NOPASSWD:ALL"], "system": false,
    });
    json!({
        "bootcmd": ["no"], "ca_certs": {"remove_defaults": false, "trusted": ["pem"]}, "chpasswd": {"expire": "false"},
        "manage_etc_hosts": true, "no_ssh_fingerprints": true, "package_update": true, "package_upgrade": false,
        "packages": ["socat"], "password": "0123", "runCmd": ["echo a: b # {{ c }} \u{2028}\u{1f600}"],
        "ssh": {"emit_keys_to_console": false}, "ssh_authorized_keys": ["k"], "ssh_pwauth": false, "user": "b",
        "ssh_keys": {"rsa_private": "a", "rsa_public": "b", "ecdsa_private": "c", "ecdsa_public": "d"},
        "users": [user, {"name": "c", "ssh_redirect_user": true, "snapuser": "c@a.example", "groups": []}],
        "writeFiles": [{"path": "/a", "content": "YQ==", "encoding": "b64", "owner": "a:a", "permissions": "0600", "defer": true}],
    })
}

#[tokio::test]
async fn every_cloud_init_and_network_field_is_accepted() {
    let Some(validators) = validators() else { return };
    let fixture = Fixture::new("rendered").await;
    fixture.create_cluster().await;
    let dual_stack = json!({"ip": "192.0.2.5/32", "gateway": "192.0.2.1", "ip6": "2001:db8::5/64", "gateway6": "2001:db8::1"});
    for (name, network, expected) in [
        (
            "static",
            json!({"ipConfig": dual_stack, "nameServer": "192.0.2.53", "searchDomain": "a.example"}),
            "Address=2001:db8::5/64 DNS=192.0.2.53 Domains=a.example Gateway=192.0.2.1 GatewayOnLink=true",
        ),
        ("slaac", json!({"ipConfig": {"ip": "dhcp", "ip6": "auto"}}), "DHCP=ipv4 IPv6AcceptRA=yes"),
        ("dhcp6", json!({"ipConfig": {"ip6": "dhcp"}}), "DHCP=ipv6"),
    ] {
        // In YAML 1.1, this MAC address is a number unless it is quoted.
        let hardware = json!({"networkDevice": {"mtu": 1400, "macAddr": "12:34:56:12:34:56"}});
        fixture.create_machine(name, json!({"network": network, "hardware": hardware, "cloudInit": {"user": every_user_field()}})).await;
        fixture.until_running(name).await;
        let unit =
            assert_cloud_init_accepts(&validators, &Seed::read(&fixture.seed_of(name)).unwrap());
        for line in expected.split(' ').chain(["MTUBytes=1400"]) {
            assert!(unit.lines().any(|found| found == line), "{line} is not in {unit}");
        }
    }
}
