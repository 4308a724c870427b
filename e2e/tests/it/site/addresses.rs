use std::{net::IpAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_driver::{AddressLookup, AddressQuery, Addresses};
use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Backend, Guest, Launch};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::support::{
    assert_contains,
    driver_harness::{DriverHarness, first_nic},
    proxmox, revoke, three_nodes,
};

const VIP: &str = "192.0.2.10";

/// A control plane guest that leads, so that its NIC has the VIP too.
struct Leader(String);

#[async_trait]
impl Backend for Leader {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        Ok(Arc::new(Self(vm.nics[0].mac.to_uppercase())))
    }
}

#[async_trait]
impl Guest for Leader {
    fn is_running(&self) -> bool {
        true
    }

    async fn press_power_button(&self) {}

    async fn kill(&self) {}

    async fn agent(&self, _command: &str, _arguments: Value) -> Option<Result<Value, String>> {
        let interface = |mac: &str, addresses: &[&str]| json!({"hardware-address": mac, "ip-addresses": addresses.iter().map(|ip| json!({"ip-address": ip})).collect::<Vec<_>>()});
        let ours =
            interface(&self.0, &[VIP, "169.254.1.1", "192.0.2.55", "fe80::1", "2001:db8::55"]);
        Some(Ok(json!([{"name": "tunl0"}, interface("0a:00:00:00:00:01", &["10.244.0.1"]), ours])))
    }
}

/// Follows the lookup's own schedule for `seconds`. Returns its result and the number of agent calls.
async fn look_up(proxmox: Proxmox, seconds: u64) -> (Addresses, usize) {
    let harness = DriverHarness::new(proxmox);
    let vm = harness.machine("a", json!({})).settle().await.vm.unwrap();
    let (mut lookup, start) = (AddressLookup::new(Vec::new(), Arc::new(|| ())), Instant::now());
    let query = AddressQuery { endpoint: VIP.parse().ok(), ..first_nic() };
    while start.elapsed() < Duration::from_secs(seconds) {
        sleep(lookup.refresh(&harness.site(), &vm, false, &query).await.unwrap()).await;
    }
    (
        lookup.addresses().clone(),
        harness
            .proxmox
            .simulator
            .requests()
            .iter()
            .filter(|request| request.path.contains("/agent/"))
            .count(),
    )
}

fn leader() -> Proxmox {
    Proxmox::new(three_nodes(), Arc::new(Leader(String::new()))).unwrap()
}

#[tokio::test(start_paused = true)]
async fn only_our_nics_own_addresses_count_and_one_answer_is_enough() {
    let own = ["192.0.2.55", "2001:db8::55"].map(|address| address.parse::<IpAddr>().unwrap());
    assert_eq!(look_up(leader(), 3600).await, (Addresses::Known(own.into()), 1));
}

#[tokio::test(start_paused = true)]
async fn a_silent_agent_is_asked_under_ten_times_in_its_first_hour() {
    assert_eq!(look_up(proxmox(three_nodes()), 3600).await, (Addresses::Pending, 8));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_reported_and_not_taken_for_a_boot() {
    let proxmox = leader();
    revoke(&proxmox, "VM.GuestAgent.Audit");
    let (Addresses::Denied(error), _) = look_up(proxmox, 60).await else { panic!("not denied") };
    assert_contains(error, "VM.GuestAgent.Audit");
}

#[tokio::test(start_paused = true)]
async fn excluded_addresses_are_left_out_and_a_nic_with_none_is_still_waited_for() {
    let harness =
        DriverHarness::new(Proxmox::new(three_nodes(), Arc::new(Leader(String::new()))).unwrap());
    let devices = json!({"networkDevices": [{"name": "a"}, {"name": "b"}]});
    let vm = harness.machine("a", devices).settle().await.vm.unwrap();
    let excluded = ["192.0.2.0/28", "2001:db8::/32"].map(|network| network.parse().unwrap());
    let (first, own) = ((0, excluded.to_vec()), vec!["192.0.2.55".parse().unwrap()]);
    for (nics, expected) in [
        (vec![first.clone()], Addresses::Known(own.clone())),
        (vec![first, (1, Vec::new())], Addresses::Partial(own)),
    ] {
        let mut lookup = AddressLookup::new(Vec::new(), Arc::new(|| ()));
        sleep(Duration::from_secs(60)).await;
        lookup.refresh(&harness.site(), &vm, false, &AddressQuery { nics, ..first_nic() }).await;
        assert_eq!(*lookup.addresses(), expected);
    }
}
