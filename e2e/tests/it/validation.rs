//! What the API server accepts and refuses once CAPVE is installed.

use capve_api::conditions::Reason;
use serde_json::{Value, json};
use strum::VariantArray;

use crate::{
    site::every_option,
    support::{
        assert_contains,
        fixture::{Fixture, GROUP},
        labs, machine_spec, merge,
    },
};

const DRY_RUN: &str = "kubectl apply --dry-run=server -f -";

impl Fixture {
    fn ours(&self, kind: &str, spec: Value) -> Value {
        self.object(&format!("{GROUP}/v1beta1"), kind, "a", json!({"spec": spec}))
    }

    fn template(&self, fields: Value) -> Value {
        self.ours(
            "ProxmoxMachineTemplate",
            json!({"template": {"spec": machine_spec(&self.proxmox, fields)}}),
        )
    }

    async fn refusal(&self, object: &Value) -> String {
        self.shell
            .pipe(DRY_RUN, &object.to_string())
            .await
            .expect_err(&object.to_string())
            .to_string()
    }
}

#[tokio::test]
async fn a_bad_machine_is_refused_with_the_field_and_the_reason() {
    let fixture = Fixture::new("bad-machines").await;
    for (path, value, reason) in [
        ("image.url", json!("ftp://a.example/a.img"), "HTTP or HTTPS"),
        ("image.url", json!("https://a.example/a.qcow2.xz"), "compressed"),
        ("image.checksum", json!("abc"), "hex digits"),
        ("vmID", json!(99), "from 100"),
        ("vmID", json!(9999), "CSI"),
        ("node", json!("../pve1"), "should match"),
        ("hardware.memory", json!(8), "greater than or equal to 16"),
        ("hardware.disk", json!("fifty"), "such as 50G"),
        ("hardware.cpuType", json!("host,hidden=1"), "should match"),
        ("hardware.networkDevice.bridge", json!("vmbr0,tag=1"), "should match"),
        ("hardware.networkDevice.macAddr", json!("01:00:00:00:00:01"), "unicast"),
        ("hardware.networkDevice.mtu", json!(100), "from 576"),
        ("network.ipConfig.ip", json!("192.0.2.10"), "prefix length"),
        ("network.ipConfig.ip6", json!("192.0.2.10/24"), "IPv6"),
        ("network.ipConfig.gateway", json!("192.0.2.1"), "static ip"),
        ("options.lock", json!("backup"), "locked VM"),
        ("options.template", json!(true), "cannot run"),
        ("options.balloon", json!(8192), "hardware.memory"),
        ("options.vcpus", json!(3), "hardware.cpu"),
        ("cloudInit.user.runCmd", json!(vec!["a"; 1025]), "at most 1024"),
        ("options.extraConfig", json!({"args": "-a"}), "takes only the keys"),
        ("options.cpuAffinity", json!("all"), "should match"),
        ("image.volume", json!("local:iso/a.iso"), "should match"),
        ("image.template", json!({"name": null}), "needs a name"),
        ("image", json!({"volume": "a1:import/a.raw", "template": {"name": "a"}}), "exactly one"),
        ("image", json!({"volume": "a1:import/a.raw", "checksum": ""}), "go with url"),
        ("image.byVersion", json!([{"version": "v1.36"}]), "exactly one"),
        ("disks", json!([{"name": "root", "keep": true}]), "cannot be kept"),
        ("disks", json!([{"name": "data", "size": "+1G"}]), "only the root disk"),
        ("hardware.pciDevices", json!([{"mapping": "gpu,host=1"}]), "should match"),
        ("options.hugePages", json!(4), "1024"),
    ] {
        let fields = path.rsplit('.').fold(value, |value, key| json!({key: value}));
        let refusal = fixture
            .refusal(&fixture.ours("ProxmoxMachine", machine_spec(&fixture.proxmox, fields)))
            .await;
        assert_contains(&refusal, &format!("spec.{path}"));
        assert_contains(&refusal, reason);
    }
    let pool = json!({"apiGroup": "a", "kind": "B", "name": "c"});
    for (mut device, reason) in [
        (json!({"name": "a-b"}), "should match"),
        (json!({"mtu": 100}), "from 576"),
        (json!({"ipv4": {"address": "2001:db8::1/64"}}), "IPv4 address"),
        (json!({"ipv6": {"address": "192.0.2.1/24"}}), "IPv6 address"),
        (json!({"ipv4": {"address": "192.0.2.1"}}), "prefix length"),
        (json!({"ipv4": {"address": "dhcp", "fromPool": pool}}), "not both"),
        (
            json!({"ipv4": {"address": "dhcp", "gateway": "192.0.2.1"}}),
            "static address or fromPool",
        ),
        (json!({"ipv6": {"fromPool": pool, "gateway": "192.0.2.1"}}), "IPv6 address"),
        (json!({"routes": [{"to": "::/0", "via": "192.0.2.1"}]}), "same family"),
        (json!({"nameServers": ["a.example"]}), "IP addresses"),
        (json!({"excludedAddresses": ["192.0.2.1-9"]}), "or networks"),
    ] {
        device["name"] = device.get("name").cloned().unwrap_or(json!("a"));
        let refusal = fixture.refusal(&fixture.template(json!({"networkDevices": [device]}))).await;
        assert_contains(&refusal, "networkDevices[0]");
        assert_contains(&refusal, reason);
    }
    let both = json!({"networkDevices": [{"name": "a"}], "network": {"ipConfig": {"ip": "dhcp"}}});
    assert_contains(fixture.refusal(&fixture.template(both)).await, "remove those");
    assert_contains(
        fixture.refusal(&fixture.template(json!({"image": {"checksumType": "md5sum"}}))).await,
        "length of its checksumType",
    );
    assert_contains(
        fixture.refusal(&fixture.template(json!({"providerID": "proxmox://a"}))).await,
        "cannot be set in a template",
    );
}

#[tokio::test]
async fn a_bad_cluster_is_refused_with_the_field_and_the_reason() {
    let fixture = Fixture::new("bad-clusters").await;
    for (fields, expected) in [
        (json!({"serverRef": {"endpoint": "http://127.0.0.1:1"}}), "must be an HTTPS URL"),
        (json!({"serverRef": {"endpoint": "https://a:b@127.0.0.1:1"}}), "without credentials"),
        (
            json!({"serverRef": {"tls": {"fingerprints": ["AB:CD"]}}}),
            "spec.serverRef.tls.fingerprints[0]",
        ),
        (json!({"controlPlaneEndpoint": {"host": "127.0.0.1"}}), "both a host and a port"),
        (json!({"controlPlaneEndpoint": {"port": 1}}), "both a host and a port"),
        (json!({"serverRef": {"ssh": {"fingerprints": ["ssh-ed25519 A"]}}}), "ssh.fingerprints[0]"),
        (json!({"storage": {"path": "here"}}), "spec.storage.path"),
        (json!({"diskStorage": "a/b"}), "spec.diskStorage"),
    ] {
        let mut spec =
            json!({"serverRef": {"endpoint": "https://127.0.0.1:1", "secretRef": {"name": "a"}}});
        merge(&mut spec, fields);
        assert_contains(
            fixture.refusal(&fixture.ours("ProxmoxCluster", spec.clone())).await,
            expected,
        );
        fixture
            .refusal(&fixture.ours("ProxmoxClusterTemplate", json!({"template": {"spec": spec}})))
            .await;
    }
}

#[tokio::test]
async fn a_template_changes_only_in_a_topology_dry_run_and_a_provider_id_never() {
    let fixture = Fixture::new("immutable").await;
    let mut spec = every_option(true);
    spec["network"] = json!({"ipConfig": {"ip": "192.0.2.5/24", "gateway": "192.0.2.1", "ip6": "2001:db8::5/64", "gateway6": "fe80::1"}});
    let (_, warnings) = fixture
        .shell
        .pipe_with_warnings("kubectl apply -f -", &fixture.template(spec).to_string())
        .await
        .unwrap();
    assert_eq!(warnings, "");
    fixture.kubectl("label pxmt/a still=writable").await;
    let mut changed = fixture.template(json!({}));
    assert_contains(fixture.refusal(&changed).await, "create a new template");
    changed["metadata"]["annotations"] = json!({"topology.cluster.x-k8s.io/dry-run": ""});
    fixture.shell.pipe(DRY_RUN, &changed.to_string()).await.unwrap();
    assert!(fixture.shell.apply(&[changed]).await.is_err());

    let machine = |fields| fixture.ours("ProxmoxMachine", machine_spec(&fixture.proxmox, fields));
    fixture.shell.apply(&[machine(json!({"providerID": "proxmox://a"}))]).await.unwrap();
    for fields in [json!({"providerID": "proxmox://b"}), json!({})] {
        assert_contains(fixture.refusal(&machine(fields)).await, "providerID cannot change");
    }
}

#[tokio::test]
async fn clusterctl_installs_the_schemas_unchanged_and_a_restricted_pod() {
    let shell = &labs::shared().await.0.shell;
    for crd in capve_api::crds() {
        let mut installed =
            shell.get(&format!("crd {}", crd.metadata.name.as_ref().unwrap())).await.unwrap();
        assert_eq!(
            installed["metadata"]["labels"]["cluster.x-k8s.io/provider"],
            "infrastructure-capve"
        );
        assert!(
            crd.spec.versions
                == serde_json::from_value::<Vec<_>>(installed["spec"]["versions"].take()).unwrap()
        );
    }
    let spec = shell.get("deployment capve-controller-manager -n capve-system").await.unwrap()["spec"]["template"]["spec"].take();
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "namespace": "capve-system"}, "spec": spec});
    shell.pipe(DRY_RUN, &pod.to_string()).await.unwrap();
    pod["spec"]["securityContext"] = json!({});
    assert_contains(shell.pipe(DRY_RUN, &pod.to_string()).await.unwrap_err(), "restricted");
}

#[tokio::test]
async fn the_template_takes_an_ssh_key_and_a_fingerprint_in_place_of_a_ca() {
    let fixture = Fixture::new("variables").await;
    let (key, fingerprint) =
        ("ssh-ed25519 AAAA+/b= me@my laptop", fixture.proxmox.simulator.fingerprint());
    let mut shell = fixture
        .shell
        .clone()
        .with([("SSH_AUTHORIZED_KEY", key), ("PROXMOX_FINGERPRINT", &fingerprint)]);
    shell.variables.remove("PROXMOX_CA_BASE64");
    let manifest = shell.run("clusterctl generate cluster v -n variables").await.unwrap();
    let accepted: Value =
        serde_json::from_str(&shell.pipe(&format!("{DRY_RUN} -o json"), &manifest).await.unwrap())
            .unwrap();
    let of_kind = |kind: &str| {
        &accepted["items"].as_array().unwrap().iter().find(|object| object["kind"] == kind).unwrap()
            ["spec"]
    };
    assert_eq!(of_kind("ProxmoxCluster")["serverRef"]["tls"]["fingerprints"], json!([fingerprint]));
    assert_eq!(
        of_kind("ProxmoxMachineTemplate")["template"]["spec"]["cloudInit"]["user"]["ssh_authorized_keys"],
        json!([key])
    );

    let script =
        std::fs::read_to_string(labs::checkout().join("templates/src/install-kubernetes.sh"))
            .unwrap();
    assert_eq!(of_kind("KubeadmConfigTemplate")["template"]["spec"]["files"][3]["content"], script);
}

#[test]
fn the_docs_explain_every_reason() {
    let page = std::fs::read_to_string(labs::checkout().join("docs/conditions.md")).unwrap();
    let unexplained: Vec<_> =
        Reason::VARIANTS.iter().filter(|reason| !page.contains(&format!("`{reason}`"))).collect();
    assert!(unexplained.is_empty(), "{unexplained:?}");
}
