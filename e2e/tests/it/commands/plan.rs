//! `capve plan` foretells what the manager does.

use capve_api::keys;
use capve_simulator::Profile;
use serde_json::{Value, json};

use super::{Operator, script};
use crate::support::{
    driver_harness::DriverHarness, fixture::GROUP, merge, templates, three_nodes, writes,
};

fn column(list: &Value, key: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

#[tokio::test]
async fn machines_land_and_images_are_downloaded_as_planned() {
    let mut profile = three_nodes();
    (profile.nodes[0].memory_gib, profile.nodes[2].cores) = (16, 8);
    let operator = Operator::new(profile, &script("").await).await;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&operator.generate(4).await).unwrap();
    for object in objects.iter_mut().filter(|object| object["kind"] == "ProxmoxMachineTemplate") {
        merge(&mut object["spec"]["template"]["spec"], json!({"image": {"preparation": null}}));
    }
    let manifest = capve_e2e::documents(&objects);
    let plan = operator.capve("plan -f - -o json", &manifest).await.expect(0, &[]).json();
    let text = operator.capve("plan -f -", &manifest).await;
    text.expect(0, &["a-control-plane #1", "lowest load", "fewest of its set", "download"]);
    operator.assert_only_read();

    let harness = DriverHarness::new(operator.proxmox.clone());
    let mut landed = Vec::new();
    for (index, set) in column(&plan["machines"], "set").into_iter().enumerate() {
        let mut machine = harness.machine(&format!("m{index}"), json!({}));
        let labels = machine.object.metadata.labels.as_mut().unwrap();
        labels.insert(keys::capi::DEPLOYMENT_NAME.into(), set.to_string());
        machine.settle().await;
        landed.push(json!(machine.vm().node));
    }
    assert_eq!((landed.len(), &landed), (7, &column(&plan["machines"], "node")));
    let downloads =
        writes(&operator.proxmox).into_iter().filter(|write| write.ends_with("/download-url"));
    let downloads: Vec<_> = downloads.map(|write| json!(write.split('/').nth(2))).collect();
    assert_eq!(downloads, column(&plan["images"], "node"));

    let again = operator.capve("plan -f - -o json", &manifest).await.json();
    assert_eq!(column(&again["images"], "download"), [false; 3]);
}

#[tokio::test]
async fn a_shared_storage_gets_one_download_and_a_range_gives_vmids() {
    let script = script("--disk-storage ceph --file-storage nfs").await;
    let operator = Operator::new(Profile::shared_storage(), &script).await;
    operator.proxmox.simulator.set_online("pve2", false);
    let range = "  template:\n    metadata: {annotations: {vmid.qemu-scheduler/range: 200-299}}\n    spec:\n      cloudInit:";
    let manifest =
        operator.generate(1).await.replace("  template:\n    spec:\n      cloudInit:", range);
    let manifest = manifest.replace("amd64.img", "amd64.img?signature=hunter2");
    let ran = operator.capve("plan -f - -o json", &manifest).await.expect(0, &["[pve2] offline"]);
    assert_eq!(column(&ran.json()["machines"], "vmid"), [200, 201, 202, 203]);
    assert_eq!(column(&ran.json()["images"], "shared"), [true]);
    assert!(!ran.out.contains("hunter2"));
}

#[tokio::test]
async fn machines_that_fit_nowhere_say_why_and_fail_the_plan() {
    let operator = Operator::new(Profile::standalone(), &script("").await).await;
    let ran = operator.capve("plan -f -", &operator.generate(9).await).await;
    ran.expect(1, &["the only node that fits", "a-md-0 #6-9", "has 0 MiB of memory left"]);
    operator.proxmox.simulator.set_quorum(false);
    operator.proxmox.simulator.grant("capve@pve", Vec::new()).unwrap();
    operator
        .capve("plan -f -", &operator.generate(1).await)
        .await
        .expect(1, &["But the credentials lack"]);
}

#[tokio::test]
async fn a_template_is_looked_for_by_version_and_instance_types_and_devices_count() {
    let mut profile = three_nodes();
    profile.timing.sample_interval = std::time::Duration::from_millis(10);
    let mut operator = Operator::new(profile, &script("").await).await;
    operator.variables.insert("TEMPLATE_NAME", "ubuntu-2404-kube-{version}".into());
    let manifest = operator.generate(1).await;
    for command in ["check -f -", "plan -f -"] {
        operator
            .capve(command, &manifest)
            .await
            .expect(1, &[&format!("no template has the name {}", templates::NAME)]);
    }
    templates::build(&operator.proxmox, "pve2", 900, "local-lvm", json!({})).await;
    let is_found = || async {
        let ran = operator.capve("check -f -", &manifest).await;
        anyhow::ensure!(ran.code == 0 && ran.out.contains("is on local-lvm of pve2"), "{ran:?}");
        Ok(())
    };
    capve_e2e::eventually("a sample of the template", 60, is_found).await.unwrap();

    let linked =
        manifest.replace("        byVersion:", "        cloneMode: Linked\n        byVersion:");
    for privilege in ["VM.Clone", "VM.Config.Cloudinit"] {
        crate::support::revoke(&operator.proxmox, privilege);
        operator.capve("check -f -", &linked).await.expect(1, &[privilege, "capve role"]);
    }
    operator.proxmox.change_role(|_| ()).unwrap();

    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&manifest).unwrap();
    let mut plan_with = async |fields: Value, more: Option<Value>| {
        let spec = &mut objects
            .iter_mut()
            .rfind(|object| object["kind"] == "ProxmoxMachineTemplate")
            .unwrap()["spec"]["template"]["spec"];
        (spec["hardware"], spec["instanceType"]) = (fields, json!("big"));
        objects.extend(more);
        operator.capve("plan -f - -o json", &json!({"items": objects}).to_string()).await
    };
    plan_with(json!({}), None).await.expect(2, &["lacks the ProxmoxInstanceType big"]);
    let big = json!({"apiVersion": "infrastructure.cluster.x-k8s.io/v1beta1", "kind": "ProxmoxInstanceType", "metadata": {"name": "big"}, "spec": {"cpu": 12}});
    let plan = plan_with(json!({}), Some(big)).await.expect(0, &[]).json();
    assert_eq!(
        json!([
            column(&plan["machines"], "node"),
            column(&plan["machines"], "cpus"),
            plan["images"]
        ]),
        json!([(["pve2"; 4]), [2, 2, 2, 12], []])
    );
    plan_with(json!({"pciDevices": [{"mapping": "gpu"}]}), None)
        .await
        .expect(1, &["no device of the PCI mapping gpu"]);
}

#[tokio::test]
async fn each_failure_domain_is_checked_and_planned_on_its_own_site() {
    let (west, east) = (Operator::stock().await, Operator::stock().await);
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&west.generate(2).await).unwrap();
    let [url, token] = ["PROXMOX_URL", "PROXMOX_SECRET"].map(|name| &east.variables[name]);
    let data = json!({"PROXMOX_TOKENID": east.variables["PROXMOX_TOKENID"], "PROXMOX_SECRET": token, "ca.crt": east.proxmox.simulator.ca_pem()});
    objects.push(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "east"}, "stringData": data}));
    for object in &mut objects {
        let change = match object["kind"].as_str().unwrap() {
            "ProxmoxCluster" => json!({"failureDomains": [
                {"name": "a", "nodes": ["pve1"]}, {"name": "b", "nodes": ["pve2", "pve9"]},
                {"name": "c", "serverRef": {"endpoint": url, "secretRef": {"name": "east"}}},
            ]}),
            "MachineDeployment" => json!({"template": {"spec": {"failureDomain": "c"}}}),
            _ => continue,
        };
        crate::support::merge(&mut object["spec"], change);
    }
    let manifest = json!({"items": objects}).to_string();
    east.proxmox.simulator.set_maintenance("pve1", true);

    let plan = west.capve("plan -f - -o json", &manifest).await.expect(0, &[]).json();
    assert_eq!(column(&plan["machines"], "failureDomain"), ["a", "b", "c", "c", "c"]);
    assert_eq!(column(&plan["machines"], "node"), ["pve1", "pve2", "pve2", "pve3", "pve2"]);
    let said = ["in b: there is no node pve9", "in c: [pve1] in HA maintenance"];
    west.capve("check -f -", &manifest).await.expect(0, &said);
    let with_ha = manifest
        .replace(r#""image":{"#, r#""highAvailability":{"enabled":true,"group":"rack"},"image":{"#);
    west.capve("check -f -", &with_ha)
        .await
        .expect(1, &["add `--ha`", "no HA group or node affinity rule rack"]);
    east.assert_only_read();
}

/// The Secret `name` with `operator`'s credentials, and an entry of `sites` that names it.
fn site_of(operator: &Operator, name: &str) -> (Value, Value) {
    let variable = |key| &operator.variables[key];
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
        "stringData": {
            keys::TOKEN_ID: variable("PROXMOX_TOKENID"), keys::TOKEN_SECRET: variable("PROXMOX_SECRET"),
            keys::CA: operator.proxmox.simulator.ca_pem(),
        },
    });
    let server = json!({"endpoint": variable("PROXMOX_URL"), "secretRef": {"name": name}});
    (secret, json!({"name": name, "serverRef": server}))
}

fn proxmox_vm(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxVM", "metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
async fn vms_that_must_be_apart_are_planned_on_two_sites_and_a_third_fits_nowhere() {
    let script = script("").await;
    let west = Operator::new(Profile::standalone(), &script).await;
    let east =
        Operator::new(Profile { name: "east".into(), ..Profile::standalone() }, &script).await;
    let (secrets, sites): (Vec<_>, Vec<_>) =
        [site_of(&west, "west"), site_of(&east, "east")].into_iter().unzip();
    let apart = json!({"antiAffinity": [{"group": "lb", "required": true}]});
    let spec = json!({"sites": sites, "image": {"url": "https://images.example/a.img"}, "placement": apart});
    let file = |count: usize| {
        let vms = (0..count).map(|index| proxmox_vm(&format!("lb-{index}"), &spec));
        json!({"kind": "List", "items": Vec::from_iter(secrets.iter().cloned().chain(vms))})
            .to_string()
    };

    let plan = west.capve("plan -f - -o json", &file(2)).await.expect(0, &[]).json();
    assert_eq!(column(&plan["machines"], "set"), ["lb-0", "lb-1"]);
    assert_eq!(column(&plan["machines"], "failureDomain"), ["west", "east"]);
    west.capve("check -f -", &file(2)).await.expect(0, &["Proxmox is ready"]);
    west.capve("check -f -", &file(3)).await.expect(1, &["in west: machine 1 of 1 of lb-2"]);
    west.assert_only_read();
    east.assert_only_read();
}

#[tokio::test]
async fn a_vms_mistakes_are_found_before_it_is_applied() {
    let operator = Operator::stock().await;
    let (secret, site) = site_of(&operator, "west");
    for (mut spec, code, message) in [
        (json!({}), 0, "Proxmox is ready"),
        (json!({"networkDevices": [{"name": "a", "bridge": "vmbr9"}]}), 1, "has no bridge vmbr9"),
        (json!({"highAvailability": {"enabled": true}}), 1, "which HA needs"),
        (json!({"bootOrder": ["floppy"]}), 2, "floppy must be"),
        (json!({"hardware": {"memroy": 1}}), 2, "there is no field spec.hardware.memroy"),
    ] {
        spec["sites"] = json!([site]);
        let file = json!({"kind": "List", "items": [secret, proxmox_vm("a", &spec)]});
        operator.capve("check -f -", &file.to_string()).await.expect(code, &[message]);
    }
}
