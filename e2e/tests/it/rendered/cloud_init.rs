//! Every field that reaches a guest with cloud-init.

use capve_e2e::modelled::Seed;
use serde_json::{Value, json};

use super::{assert_cloud_init_accepts, validators};
use crate::support::{CLOUD_CONFIG, assert_contains, fixture::Fixture, gzip};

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
        fixture.kubectl("delete machines --all --timeout 10m").await;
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

/// Three NICs, with all that each can be given.
pub fn every_network_field() -> Value {
    json!({"networkDevices": [
        {"name": "eth0", "ipv4": {"address": "dhcp"}, "ipv6": {"address": "dhcp"}, "metric": 50},
        {
            "name": "eth1", "mtu": 1400, "metric": 300, "nameServers": ["2001:db8::53"], "searchDomains": ["a.example"],
            "ipv6": {"address": "2001:db8::5/64", "gateway": "2001:db8::1"},
            "routes": [{"to": "2001:db8:1::7/48", "via": "2001:db8::2", "metric": 7}],
        },
        {"name": "eth2", "ipv4": {"address": "192.0.2.5/24"}},
    ]})
}

#[tokio::test]
async fn packed_bootstrap_data_is_merged_and_an_ipv6_only_second_nic_gets_its_address_and_metric() {
    let Some(validators) = validators() else { return };
    let fixture = Fixture::new("rendered-nics").await;
    fixture.create_cluster().await;
    let mut spec = every_network_field();
    spec["networkDevices"]
        .as_array_mut()
        .unwrap()
        .extend([json!({"name": "slaac", "ipv6": {"address": "auto"}}), json!({"name": "bare"})]);
    spec["networkDevices"].as_array_mut().unwrap().push(json!({
        "name": "policy", "ipv4": {"address": "198.51.100.5/24"}, "guestMTU": 1300,
        "routes": [{"to": "203.0.113.0/24", "table": 7}],
        "routingPolicy": [{"from": "198.51.100.5", "table": 7, "priority": 90}],
    }));
    spec["network"]["vrfs"] = json!([{
        "name": "vrf-ext", "table": 500, "interfaces": ["eth2"],
        "routes": [{"to": "0.0.0.0/0", "via": "192.0.2.1"}], "routingPolicy": [{"to": "192.0.2.0/24"}],
    }]);
    spec["cloudInit"] = json!({"user": {"runCmd": ["mine"]}});
    fixture.boot("a", spec, gzip(CLOUD_CONFIG)).await;
    fixture.until_running("a").await;
    let seed = Seed::read(&fixture.seed_of("a")).unwrap();
    assert!(seed.runs("bootstrap-secret") && seed.runs("mine"));
    let units = assert_cloud_init_accepts(&validators, &seed).replace('\n', " ");
    for part in [
        "RouteMetric=50",
        "[DHCP] RouteMetric=2300",
        "Address=2001:db8::5/64 DNS=2001:db8::53 Domains=a.example",
        "Destination=::/0 Gateway=2001:db8::1 Metric=300",
        "Destination=2001:db8:1::/48 Gateway=2001:db8::2 Metric=7",
        "MTUBytes=1400",
        "RequiredForOnline=no",
        "MTUBytes=1300",
        "Destination=203.0.113.0/24 Scope=link Table=7",
        "[RoutingPolicyRule] From=198.51.100.5/32 Table=7 Priority=90",
        "VRF=vrf-ext",
        "Destination=0.0.0.0/0 Gateway=192.0.2.1 Table=500",
        "[RoutingPolicyRule] To=192.0.2.0/24 Table=500",
    ] {
        assert_contains(&units, part);
    }
}
