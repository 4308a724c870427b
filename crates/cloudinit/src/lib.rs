//! Renders user-data, meta-data and network-config, and packs them as a NoCloud seed.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod bootstrap;
pub mod build;
mod document;
mod ignition;
mod iso;
mod meta_data;
mod mounts;
mod netplan;
mod network;
mod networkd;
mod result;
mod user_data;

pub use bootstrap::Bootstrap;
use bootstrap::Format;
pub use iso::IsoError;
pub use meta_data::MetaData;
pub use mounts::{Mount, add_mounts};
pub use network::{Addressing, Network, Nic, Route, RoutingRule, Vrf};
pub use result::{RESULT_FILE, failed_modules};
pub use user_data::CloudConfig;

/// Everything that a guest is told at its first boot.
pub struct Seed<'a> {
    pub bootstrap: &'a Bootstrap,
    /// The user's own cloud-config, which goes before the bootstrap data.
    pub user_config: &'a CloudConfig,
    /// The SSH keys of a system with Ignition. Cloud-config has them in `user_config`.
    pub ssh_keys: &'a [String],
    pub meta_data: MetaData<'a>,
    pub network: &'a Network,
    /// The MAC address of each NIC in `network` that the VM has.
    pub macs: Vec<String>,
}

/// The files of a seed. The user-data holds secrets, so there is no `Debug`.
#[derive(Default)]
pub struct Documents {
    pub meta_data: String,
    pub network_config: String,
    pub user_data: Vec<u8>,
}

impl Seed<'_> {
    pub fn render(&self) -> Documents {
        let Self { bootstrap, user_config, meta_data, .. } = self;
        let nics: Vec<_> =
            self.network.nics.iter().zip(self.macs.iter().map(String::as_str)).collect();
        match &bootstrap.format {
            Format::CloudConfig { content_type } => Documents {
                meta_data: meta_data.render(),
                network_config: netplan::render(&nics, &self.network.vrfs),
                user_data: user_data::render(bootstrap.bytes(), content_type, user_config),
            },
            Format::Ignition { version } => Documents {
                meta_data: meta_data.render(),
                network_config: ignition::network_config(),
                user_data: ignition::wrap(
                    bootstrap.bytes(),
                    version,
                    meta_data,
                    self.network,
                    &nics,
                    self.ssh_keys,
                ),
            },
            Format::Other => Documents {
                meta_data: meta_data.render(),
                network_config: netplan::render_for_talos(&nics),
                user_data: bootstrap.bytes().to_vec(),
            },
        }
    }
}

impl Documents {
    /// The files as a CD-ROM image. It holds the time of its making, so no two are equal.
    pub fn iso(self) -> Result<Vec<u8>, IsoError> {
        iso::pack([
            ("meta-data", self.meta_data.into()),
            ("network-config", self.network_config.into()),
            ("user-data", self.user_data),
            // Proxmox's own drive always has it, and Flatcar's Afterburn fails without it.
            ("vendor-data", Vec::new()),
        ])
    }
}
