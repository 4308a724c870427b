//! The real cloud-init, netplan, Ignition and kubeadm judge what reaches a guest, without booting one.

mod cloud_init;
mod other_systems;
mod scripts;
mod templates;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use capve_e2e::{Lab, modelled::Seed, tools, unpacked::programs as validators};
use serde_json::{Value, json};

use crate::support::labs;

const SCHEMA: &str =
    "root/usr/lib/python3/dist-packages/cloudinit/config/schemas/schema-cloud-config-v1.json";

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

/// cloud-init turns it into netplan's file, as in a guest, and netplan into networkd's, which are returned.
fn check_network(validators: &Path, config: &Value) -> Result<String, String> {
    let convert = "devel net-convert --network-data input --kind yaml --distro ubuntu --output-kind netplan --directory root";
    let folder = judge(&validators.join("cloud-init"), convert, &config.to_string())?;
    run(&validators.join("netplan"), "generate --root-dir root", &folder)?;
    let unit = |nic| {
        fs::read_to_string(
            folder.join(format!("root/run/systemd/network/10-netplan-{nic}.network")),
        )
    };
    let devices = ["ethernets", "vrfs"].into_iter().filter_map(|kind| config[kind].as_object());
    Ok(devices.flatten().map(|(name, _)| unit(name).unwrap()).collect())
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

fn check_ignition(validators: &Path, config: &Value) -> Result<(), String> {
    let validator = match config["ignition"]["version"].as_str().unwrap().starts_with('2') {
        true => tools::ignition_2_validator().unwrap(),
        false => validators.join("ignition-validate"),
    };
    // An unknown key is only a warning.
    let folder = judge(&validator, "input", &config.to_string())?;
    let output = Command::new(validator).arg("input").current_dir(folder).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if said.trim().is_empty() { Ok(()) } else { Err(said) }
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

/// Checks that `seeds` are those of one builder and of `count` machines.
pub fn assert_kubeadm_accepts(seeds: &[Seed], count: usize) {
    assert_eq!(seeds.len(), count + 1);
    let machines = Vec::from_iter(seeds.iter().filter(|seed| !is_builders(seed)));
    assert_eq!(machines.len(), count);
    for seed in machines {
        let config = seed
            .file("/run/kubeadm/kubeadm.yaml")
            .or(seed.file("/run/kubeadm/kubeadm-join-config.yaml"));
        check_kubeadm(config.unwrap()).unwrap();
    }
}

fn is_builders(seed: &Seed) -> bool {
    seed.file(capve_cloudinit::build::FINISH_SCRIPT).is_some()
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
    for version in ["2.3.0", "3.2.0"] {
        check_ignition(&validators, &json!({"ignition": {"version": version}})).unwrap();
        assert!(
            check_ignition(&validators, &json!({"ignition": {"version": version}, "colour": 1}))
                .is_err()
        );
    }
}
