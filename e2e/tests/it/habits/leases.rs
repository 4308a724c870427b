//! A DHCP server that gives a machine another address.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_api::keys;
use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Backend, Guest, Launch};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    faults::machine_harness::{MACHINE, MachineHarness},
    support::{assert_contains, three_nodes},
};

/// Guests that report whatever address this holds.
#[derive(Clone)]
struct Lease(Arc<Mutex<&'static str>>);

struct Client {
    mac: String,
    lease: Lease,
    is_running: Mutex<bool>,
}

#[async_trait]
impl Backend for Lease {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        Ok(Arc::new(Client {
            mac: vm.nics[0].mac.clone(),
            lease: self.clone(),
            is_running: true.into(),
        }))
    }
}

#[async_trait]
impl Guest for Client {
    fn is_running(&self) -> bool {
        *self.is_running.lock()
    }

    async fn press_power_button(&self) {}

    async fn kill(&self) {
        *self.is_running.lock() = false;
    }

    async fn agent(&self, _command: &str, _arguments: Value) -> Option<Result<Value, String>> {
        let addresses = json!([{"ip-address": *self.lease.0.lock()}]);
        Some(Ok(json!([{"hardware-address": self.mac, "ip-addresses": addresses}])))
    }
}

async fn machine_with_lease(labels: Value) -> (MachineHarness, Lease) {
    let lease = Lease(Arc::new("192.0.2.7".into()));
    let proxmox = Proxmox::new(three_nodes(), Arc::new(lease.clone())).unwrap();
    let mut harness = MachineHarness::around(proxmox, None);
    harness.machine_spec["network"]["ipConfig"]["ip"] = json!("dhcp");
    harness.add_cluster().await;
    harness.add_machine_with(json!({"metadata": {"labels": labels}}));
    harness.bring_up().await;
    harness.until_true(MACHINE, "AddressesKnown").await;
    (harness, lease)
}

async fn restart_with(harness: &MachineHarness, lease: &Lease, address: &'static str) {
    harness.admin(&format!("POST {}/status/stop", harness.vm_path()), json!({})).await;
    harness.until_reason(MACHINE, "Ready", "VMStopped").await;
    *lease.0.lock() = address;
    harness.admin(&format!("POST {}/status/start", harness.vm_path()), json!({})).await;
    sleep(Duration::from_secs(120)).await;
    assert_eq!(harness.server.get(MACHINE)["status"]["addresses"][1]["address"], address);
}

fn warnings(harness: &MachineHarness) -> Vec<String> {
    let events = harness.server.events(MACHINE).into_iter();
    events.filter(|(reason, _)| reason == "AddressChanged").map(|(_, note)| note).collect()
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_machine_says_so_until_it_has_its_address_back() {
    let (harness, lease) = machine_with_lease(json!({keys::capi::CONTROL_PLANE: ""})).await;
    restart_with(&harness, &lease, "192.0.2.8").await;
    let message = harness.until_reason(MACHINE, "AddressesKnown", "AddressChanged").await;
    assert_contains(message, "from 192.0.2.7 to 192.0.2.8");

    restart_with(&harness, &lease, "192.0.2.7").await;
    harness.until_true(MACHINE, "AddressesKnown").await;
    assert_eq!(warnings(&harness).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_worker_says_so_once_and_not_while_it_waits_for_a_lease() {
    let (harness, lease) = machine_with_lease(json!({})).await;
    restart_with(&harness, &lease, "2001:db8::7").await;
    assert_eq!(warnings(&harness), [""; 0]);

    restart_with(&harness, &lease, "192.0.2.8").await;
    harness.until_true(MACHINE, "AddressesKnown").await;
    let [warning] = &warnings(&harness)[..] else { panic!("{:?}", warnings(&harness)) };
    assert_contains(warning, "from 192.0.2.7 to 192.0.2.8");
}
