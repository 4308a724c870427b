//! What each flavour of the cluster template generates.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use capve_e2e::{Guests, Lab, Shell, eventually};
use serde_json::{Value, json};

use super::{
    assert_cloud_init_accepts, assert_kubeadm_accepts, check_ignition, check_kubeadm,
    delivered_seeds,
    other_systems::{content, document, files},
    run, validators,
};
use crate::support::{assert_contains, bases_and_vms, labs};

/// Its comment could be taken for YAML, so it needs the quotes that the docs ask for.
const SSH_KEY: &str = r#"ssh-ed25519 AAAA HOME\me: "work", [old] #2"#;
const INSTALLER: &str = include_str!("../../../../templates/src/install-kubernetes.sh");

async fn generate(shell: &Shell, name: &str, flavour: &str) -> Result<Vec<Value>> {
    let line =
        format!("clusterctl generate cluster {name} --worker-machine-count 1 --flavor={flavour}");
    Ok(serde_saphyr::from_multiple(&shell.run(&line).await?)?)
}

#[tokio::test(flavor = "multi_thread")]
async fn what_every_template_generates_is_accepted() -> Result<()> {
    let lab = labs::start("templates", Guests::Modelled).await;
    let _manager = lab.start_manager("capve", &[]).await?;
    let shell = lab.shell.clone().with([
        ("SSH_AUTHORIZED_KEY", &*format!("'{SSH_KEY}'")),
        ("IP_POOL_NAME", "pool"),
        ("PROXMOX_IDENTITY", "team"),
        ("NAME_SERVERS", "192.0.2.53,2001:db8::53"),
        ("TALOS_VERSION", "v1.13"),
        ("TEMPLATE_NAME", "ubuntu-2404-kube-{version}"),
    ]);
    for file in fs::read_dir(labs::checkout().join("templates"))? {
        let name = file?.file_name().to_string_lossy().replace(".yaml", "");
        let Some(flavour) = name.strip_prefix("cluster-template") else { continue };
        // The two forms of a flavour share their NICs, so one of them tries a VLAN.
        let has_identity = flavour.ends_with("-identity");
        let shell = shell.clone().with(has_identity.then_some(("PROXMOX_VLAN", "20")));
        let objects = generate(&shell, "dry", flavour.trim_start_matches('-')).await?;
        let has_token = json!(objects).to_string().contains(&lab.proxmox.token_secret);
        assert_eq!(has_token, !has_identity, "{name}");
        assert_accepted(&shell, objects).await?;
    }
    let on_pool = generate(&shell, "dry", "ipam").await?;
    let cluster = on_pool.iter().find(|object| object["kind"] == "ProxmoxCluster").unwrap();
    assert_eq!(
        cluster["spec"]["controlPlaneEndpointFromPool"],
        json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "pool"})
    );

    let variables = [("PROXMOX_VLAN", "20"), ("CNI_URL", "none")];
    dhcp_forms_a_cluster_that_awaits_its_cni(&lab, &shell.clone().with(variables)).await?;
    // No modelled guest reads Ignition, so nothing answers on this port.
    flatcar_gets_a_sound_kubeadm_config(&lab, &shell.with([("CONTROLPLANE_PORT", "1")])).await
}

/// Talos's CRDs are not at hand, so of its kinds only the patches are read.
async fn assert_accepted(shell: &Shell, mut objects: Vec<Value>) -> Result<()> {
    for object in objects.extract_if(.., |object| object["kind"].to_string().contains("Talos")) {
        let configs = ["/spec/template/spec", "/spec/controlPlaneConfig/controlplane"];
        let config = configs.iter().find_map(|path| object.pointer(path)).unwrap();
        for patch in config["strategicPatches"].as_array().unwrap() {
            ensure!(
                serde_saphyr::from_str::<Value>(patch.as_str().unwrap())?["machine"].is_object()
            );
        }
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    shell.pipe("kubectl apply --dry-run=server -f -", &list).await.map(drop)
}

async fn dhcp_forms_a_cluster_that_awaits_its_cni(lab: &Lab, shell: &Shell) -> Result<()> {
    shell.apply(&generate(shell, "leased", "dhcp").await?).await?;
    eventually("two Nodes", 600, || async {
        let machines = shell.list("machines").await?;
        ensure!(
            machines.iter().filter(|machine| machine["status"]["phase"] == "Running").count() == 2
        );
        Ok(())
    })
    .await?;
    bases_and_vms(&lab.proxmox)
        .1
        .iter()
        .for_each(|vm| assert_contains(&vm.config["net0"], "tag=20"));

    let nodes = shell.workload("leased").await?.run("kubectl get nodes").await?;
    assert_eq!(nodes.matches("NotReady").count(), 2);

    let seeds = delivered_seeds(lab);
    assert_kubeadm_accepts(&seeds, 2);
    for seed in &seeds {
        let keys = (!super::is_builders(seed)).then(|| json!([SSH_KEY]));
        assert_eq!(seed.cloud_config.get("ssh_authorized_keys"), keys.as_ref());
        let installer = seed.file("/var/lib/capve/install-kubernetes.sh");
        assert_eq!(installer.map(str::trim), Some(INSTALLER.trim()));
        if let Some(validators) = validators() {
            assert_contains(assert_cloud_init_accepts(&validators, seed), "ClientIdentifier=mac");
        }
    }
    Ok(())
}

/// Plays the guest's part as far as filling in the meta-data.
async fn flatcar_gets_a_sound_kubeadm_config(lab: &Lab, shell: &Shell) -> Result<()> {
    shell.apply(&generate(shell, "flatcar", "flatcar").await?).await?;
    let (vm, iso) = eventually("a VM with its seed", 600, || async {
        let mut vms = lab.proxmox.simulator.vms().into_iter();
        let vm = vms
            .find(|vm| vm.running && vm.config["name"].starts_with("flatcar"))
            .context("no VM")?;
        let volume = vm.config["scsi30"].split(',').next().unwrap();
        Ok((vm.clone(), lab.proxmox.simulator.file(&vm.node, volume).context("no seed")?))
    })
    .await?;
    let ours = document(&iso, "user-data");
    let theirs: Value = serde_json::from_str(&content(&ours["ignition"]["config"]["append"][0]))?;
    if let Some(validators) = validators() {
        // Cluster API has checked the one inside, in its strict mode.
        check_ignition(&validators, &ours).unwrap();
    }
    assert_eq!(ours["passwd"]["users"][0]["sshAuthorizedKeys"], json!([SSH_KEY]));

    let (root, files) = (labs::folder("flatcar"), [files(&ours), files(&theirs)]);
    for (path, text) in files.iter().flatten() {
        fs::create_dir_all(root.join(&path[1..]).parent().unwrap())?;
        fs::write(root.join(&path[1..]), text)?;
    }
    let script = &files[1]["/etc/kubeadm.sh"];
    assert_contains(script, "\nkubeadm init");
    let fill_in = script.lines().find(|line| line.starts_with("/etc/capve/fill-in.sh")).unwrap();
    run(Path::new("sh"), &fill_in.replace("/etc/", "etc/"), &root).unwrap();

    let [kubeadm, kube_vip] = ["kubeadm.yml", "kubernetes/manifests/kube-vip.yaml"]
        .map(|path| fs::read_to_string(root.join("etc").join(path)).unwrap());
    check_kubeadm(&kubeadm).unwrap();
    assert_contains(&kubeadm, &vm.config["smbios1"].replace("uuid=", "proxmox://"));
    assert_contains(&kube_vip, r#"value: "127.0.0.1""#);
    let kubelet = root.join("etc/systemd/system/kubelet.service.d/20-node-ip.conf");
    assert_contains(fs::read_to_string(kubelet)?, "set-node-ip.sh 127.0.0.1 ");
    assert!(!(kubeadm + &kube_vip).contains("{{"));
    Ok(())
}
