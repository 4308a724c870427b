//! Guests that do nothing but run, and shut down when asked.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{Backend, Guest, Launch};

/// Guests that have no agent.
pub struct SilentGuests;

/// Guests whose agents come up this long after the start, and report an address for each NIC.
pub struct IdleGuests(pub Duration);

#[async_trait]
impl Backend for SilentGuests {
    async fn start(&self, _vm: Launch) -> Result<Arc<dyn Guest>, String> {
        Ok(Arc::new(Idle::silent()))
    }
}

#[async_trait]
impl Backend for IdleGuests {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        let macs = vm.nics.into_iter().map(|nic| nic.mac).collect();
        Ok(Arc::new(Idle { agent: Some((Instant::now() + self.0, macs)), ..Idle::silent() }))
    }
}

pub(crate) struct Idle {
    running: Mutex<bool>,
    /// When the agent is up, and the guest's MAC addresses.
    agent: Option<(Instant, Vec<String>)>,
}

impl Idle {
    pub fn silent() -> Self {
        Self { running: true.into(), agent: None }
    }
}

/// A NIC as the agent reports it, with a documentation address that follows from `mac`.
fn interface(mac: &str) -> Value {
    let host = Vec::from_iter(mac.split(':')).chunks(2).map(<[_]>::concat).collect::<Vec<_>>();
    let address = format!("2001:db8::{}", host.join(":"));
    json!({"hardware-address": mac, "ip-addresses": [{"ip-address": address, "prefix": 64}]})
}

#[async_trait]
impl Guest for Idle {
    fn is_running(&self) -> bool {
        *self.running.lock()
    }

    async fn press_power_button(&self) {
        self.kill().await;
    }

    async fn kill(&self) {
        *self.running.lock() = false;
    }

    async fn agent(&self, command: &str, _arguments: Value) -> Option<Result<Value, String>> {
        let (_, macs) = self.agent.as_ref().filter(|(up, _)| Instant::now() >= *up)?;
        Some(match command {
            "guest-ping" => Ok(json!({})),
            "guest-network-get-interfaces" => Ok(macs.iter().map(|mac| interface(mac)).collect()),
            _ => Err(format!("Command {command} has been disabled")),
        })
    }
}
