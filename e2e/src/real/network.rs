//! The guests' bridge.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::GATEWAY;
use crate::{Process, cache::run, kubernetes::Host};

const BRIDGE: &str = "vmbr0";

fn ip(arguments: &str) -> Result<String> {
    run(Command::new("ip").args(arguments.split(' ')))
}

/// Sets up loopback and the bridge. Refuses unless the namespace is new, and so leads nowhere.
pub fn isolate() -> Result<()> {
    let links = ip("link show up")?;
    ensure!(
        links.is_empty(),
        "real guests need a new network namespace; use `make test-guests` or `make lab GUESTS=real`"
    );
    for command in [
        "link set lo up",
        &format!("link add {BRIDGE} up type bridge"),
        &format!("address add {GATEWAY}/24 dev {BRIDGE}"),
    ] {
        ip(command).context("cannot set up the guests' network")?;
    }
    Ok(())
}

pub fn serve_dhcp(host: &Host) -> Result<Process> {
    let mut command = Command::new("dnsmasq");
    command.current_dir(&host.folder).args([
        "--no-daemon",
        "--conf-file=/dev/null",
        "--leasefile-ro",
        // No DNS, and no ping to an address before it is offered.
        "--port=0",
        "--no-ping",
        "--bind-interfaces",
        &format!("--interface={BRIDGE}"),
        "--dhcp-range=198.18.0.100,198.18.0.199,12h",
    ]);
    host.processes.spawn("dnsmasq", &mut command)
}
