use super::*;
use crate::commands::findings::describe;

fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let api_version = format!("infrastructure.cluster.x-k8s.io/{version}");
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn cluster_spec() -> Value {
    let four =
        json!({"addresses": ["192.0.2.20-192.0.2.60"], "prefix": 24, "gateway": "192.0.2.1"});
    let six = json!({"addresses": ["2001:db8::10-2001:db8::20"], "prefix": 64});
    let zone = json!({"zone": "east", "ipv6Config": six, "dnsServers": ["2001:db8::53"]});
    json!({"allowedNodes": ["pve1"], "dnsServers": ["192.0.2.53"], "ipv4Config": four, "zoneConfig": [zone]})
}

/// The spec that a template with `changes` gets, and what is said about it.
fn template(version: &str, changes: Value, others: &[Value]) -> (Value, String) {
    let mut spec = json!({"templateID": 900, "network": {"networkDevices": [{"bridge": "vmbr0"}]}});
    json_patch::merge(&mut spec, &changes);
    let own = [
        object(version, "ProxmoxMachineTemplate", "t", json!({"template": {"spec": spec}})),
        object(version, "ProxmoxCluster", "c", cluster_spec()),
    ];
    let mut conversion = convert(&[&own, others].concat(), &Settings::default());
    conversion.findings.retain(|finding| finding.object.ends_with(" t"));
    let spec = conversion.results[0].object["spec"]["template"]["spec"].take();
    (spec, describe(&conversion.findings))
}

fn pool(name: &str) -> Value {
    json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name})
}

#[test]
fn a_template_gets_its_clusters_defaults_and_keeps_the_size_of_its_vm_template() {
    let (spec, said) = template("v1alpha2", json!({"numCores": 4}), &[]);
    let nic = json!({
        "name": "eth0", "bridge": "vmbr0", "model": "virtio", "firewall": false, "metric": 100,
        "nameServers": ["192.0.2.53"], "ipv4": {"fromPool": pool("c-v4-icip")},
    });
    let expected = json!({
        "image": {"template": {"vmID": 900}, "cloneMode": "Full"}, "placement": {"nodes": ["pve1"]},
        "hardware": {"cpu": 4}, "sizeFromTemplate": true, "disks": [{"name": "root", "size": "+0"}],
        "networkDevices": [nic],
    });
    assert_eq!((spec, said), (expected, String::new()));
}

#[test]
fn both_versions_of_a_network_give_the_same_spec() {
    let routing =
        json!({"routes": [{"to": "default", "via": "198.51.100.1", "table": 7}], "linkMtu": 1400});
    let [mut old, mut new] = [json!({"ipv4PoolRef": pool("p")}), json!({"ipPoolRef": [pool("p")]})];
    for nic in [&mut old, &mut new] {
        json_patch::merge(nic, &json!({"name": "net1", "bridge": "vmbr1", "vlan": 20}));
        json_patch::merge(nic, &routing);
    }
    let vrfs = json!([{"name": "ext", "table": 7, "interfaces": ["net1"], "routingPolicy": [{"from": "198.51.100.5"}]}]);
    let first = json!({"bridge": "vmbr0"});
    let old =
        json!({"networkDevices": null, "default": first, "additionalDevices": [old], "vrfs": vrfs});
    let new = json!({"networkDevices": [new, first], "vrfs": vrfs});
    let known = [
        json!({"kind": "InClusterIPPool", "metadata": {"name": "p", "annotations": {"metric": "200"}}, "spec": {"addresses": ["198.51.100.0/25"], "gateway": "198.51.100.1"}}),
    ];
    let (spec, said) = template("v1alpha1", json!({"network": old}), &known);
    assert_eq!((spec.clone(), said), template("v1alpha2", json!({"network": new}), &known));
    let second = json!({
        "name": "eth1", "bridge": "vmbr1", "model": "virtio", "firewall": false, "tag": 20, "guestMTU": 1400, "metric": 200,
        "nameServers": ["192.0.2.53"], "ipv4": {"fromPool": pool("p")},
        "routes": [{"to": "0.0.0.0/0", "via": "198.51.100.1", "table": 7}],
    });
    assert_eq!(spec["networkDevices"][1], second);
    let vrf = json!({"name": "ext", "table": 7, "interfaces": ["eth1"], "routingPolicy": [{"from": "198.51.100.5/32"}]});
    assert_eq!(spec["network"]["vrfs"], json!([vrf]));
}

#[test]
fn a_zone_and_each_match_policy_convert() {
    let (spec, _) = template("v1alpha2", json!({"network": {"zone": "east"}}), &[]);
    let nic = &spec["networkDevices"][0];
    assert_eq!(
        json!([nic["ipv4"], nic["ipv6"]["fromPool"], nic["nameServers"]]),
        json!([null, pool("c-east-v6-icip"), ["2001:db8::53"]])
    );
    for (policy, ours) in [
        (None, "None"),
        (Some("exact"), "None"),
        (Some("uniqueSubset"), "Any"),
        (Some("bestSubset"), "Fewest"),
    ] {
        let changes = json!({"templateID": null, "templateSelector": {"matchTags": ["a"], "matchPolicy": policy}});
        assert_eq!(
            template("v1alpha2", changes, &[]).0["image"]["template"],
            json!({"tags": ["a"], "otherTags": ours})
        );
    }
}

#[test]
fn each_field_that_is_not_carried_over_is_named() {
    let two_pools = json!({"networkDevices": [{"bridge": "a", "ipPoolRef": [pool("more")]}]});
    for (changes, expected) in [
        (json!({"format": "qcow2"}), "note      format: left out"),
        (json!({"checks": {"skipQemuGuestAgent": true}}), "note      checks: left out"),
        (json!({"snapName": "a"}), "OBSTACLE  snapName"),
        (
            json!({"disks": {"additionalVolumes": [{"sizeGb": 5}]}}),
            "OBSTACLE  disks.additionalVolumes[0].sizeGb",
        ),
        (json!({"full": "no"}), "OBSTACLE  full"),
        (json!({"network": 5}), "OBSTACLE  network"),
        (json!({"network": {"zone": "west"}}), "OBSTACLE  network.zone"),
        (json!({"network": two_pools}), "give the pool more a NIC of its own"),
        (json!({"numCores": "four"}), "OBSTACLE  CAPVE refuses the result"),
    ] {
        let (_, said) = template("v1alpha2", changes, &[]);
        assert!(said.contains(expected), "{expected} is not in {said}");
    }
}

#[test]
fn verification_is_turned_off_only_on_request_and_only_where_it_was_off() {
    let mut spec = cluster_spec();
    spec["credentialsRef"] = json!({"name": "s"});
    for (insecure, is_asked, tls) in [
        (json!("true"), false, Value::Null),
        (json!(""), true, json!({"insecureSkipVerify": true})),
        (json!("false"), true, Value::Null),
    ] {
        let data = json!({"url": "https://pve.example:8006", "token": "a@pve!b", "secret": "c", "insecure": insecure});
        let secret = json!({"kind": "Secret", "metadata": {"name": "s"}, "stringData": data});
        let trust = Trust { skips_verification: is_asked, ..Trust::default() };
        let objects = [object("v1alpha2", "ProxmoxCluster", "c", spec.clone()), secret];
        let results = convert(&objects, &Settings { trust, ..Settings::default() }).results;
        let server = &results[0].object["spec"]["serverRef"];
        assert_eq!([&server["tls"], &server["secretRef"]["name"]], [&tls, &json!("s-capve")]);
        assert_eq!(
            results[1].added[0]["stringData"],
            json!({"PROXMOX_TOKENID": "a@pve!b", "PROXMOX_SECRET": "c"})
        );
    }
}

#[test]
fn two_secrets_of_one_name_are_not_taken_for_each_other() {
    let secret =
        |url| json!({"kind": "Secret", "metadata": {"name": "s"}, "stringData": {"url": url}});
    let conversion =
        convert(&[secret("https://a.example"), secret("https://b.example")], &Settings::default());
    assert!(describe(&conversion.findings).contains("OBSTACLE  it is there twice"));
}

#[test]
fn a_control_planes_reference_gets_our_version() {
    let reference = |version| json!({"apiVersion": format!("infrastructure.cluster.x-k8s.io/{version}"), "kind": "ProxmoxMachineTemplate", "name": "t"});
    let control_plane = json!({"kind": "TalosControlPlane", "spec": {"infrastructureTemplate": reference("v1alpha1")}});
    let results = convert(&[control_plane], &Settings::default()).results;
    assert_eq!(results[0].object["spec"]["infrastructureTemplate"], reference("v1beta1"));
}
