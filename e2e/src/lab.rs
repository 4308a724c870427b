//! Puts a simulated Proxmox beside the management cluster.

use std::{fs, ops::Deref, sync::Arc};

use anyhow::Result;
use capve_simulator::{Backend, Profile, Release, Server};

use crate::{
    Management, Settings,
    modelled::ModelledGuests,
    proxmox::Proxmox,
    real::{GuestEnvironment, Mirror},
};

/// What runs in the simulated VMs.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum Guests {
    /// Models of cloud-init and kubeadm, which run no commands
    #[default]
    Modelled,
    /// Debian under QEMU; needs root
    Real,
}

/// A management cluster with CAPVE installed, and a Proxmox of three nodes. Dropping it stops both.
pub struct Lab {
    pub proxmox: Proxmox,
    /// The backend that runs the guests, for a test that wants them in a Proxmox of its own.
    pub guests: Arc<dyn Backend>,
    /// What real guests fetch from.
    pub mirror: Option<Arc<Mirror>>,
    _surroundings: Option<GuestEnvironment>,
    _proxmox_server: Server,
    management: Management,
}

impl Deref for Lab {
    type Target = Management;

    fn deref(&self) -> &Management {
        &self.management
    }
}

impl Lab {
    /// Starts everything but CAPVE's manager.
    pub async fn start(settings: &Settings) -> Result<Self> {
        let mut management = Management::start(settings).await?;
        let host = management.host.clone();
        let (guests, environment): (Arc<dyn Backend>, _) = match settings.guests {
            Some(Guests::Real) => GuestEnvironment::start(&host)
                .await
                .map(|around| (around.backend.clone() as _, Some(around)))?,
            _ => (Arc::new(ModelledGuests::new(&host)), None),
        };
        let proxmox = Proxmox::new(Profile::cluster(Release::V9, 3), guests.clone())?;
        if environment.is_some() {
            proxmox.allow_file_reads()?;
        }
        let proxmox_server = Server::start(proxmox.simulator.clone(), 0).await?;
        let ca_file = host.folder.join("proxmox-ca.crt");
        fs::write(&ca_file, proxmox.simulator.ca_pem())?;
        management.shell = (management.shell.clone())
            .with(proxmox.variables(&proxmox_server.url()))
            .with([
                ("PROXMOX_CA_FILE", ca_file.display().to_string()),
                ("PROXMOX_ROOT_PASSWORD", proxmox.simulator.root_password()),
                // The endpoint comes from this range, and Cluster API dials it.
                ("IP_RANGE", "127.1.0.20-127.1.0.99".to_owned()),
                ("IP_GATEWAY", "127.1.0.1".to_owned()),
                ("NAME_SERVERS", "127.1.0.1".to_owned()),
                ("CONTROLPLANE_HOST", "127.0.0.1".to_owned()),
                ("CONTROLPLANE_PORT", host.processes.free_port()?.to_string()),
            ])
            .with(environment.iter().flat_map(|around| around.variables.clone()));
        Ok(Self {
            proxmox,
            guests,
            mirror: environment.as_ref().map(|around| around.mirror.clone()),
            _surroundings: environment,
            _proxmox_server: proxmox_server,
            management,
        })
    }
}
