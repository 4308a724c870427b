//! Real guests: QEMU boots them on a bridge in a network namespace that has no way out.

mod images;
mod mirror;
mod network;
pub mod offline;

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Result;
use capve_simulator::Qemu;
use tokio::{net::TcpListener, task::JoinSet};
use tower_http::services::ServeDir;

pub use self::{images::ensure as ensure_images, mirror::Mirror};
use crate::{Process, kubernetes::Host};

/// The lab's address on the bridge: the guests' gateway, DHCP server and mirror.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The control plane endpoint's address, outside the DHCP range.
const CONTROL_PLANE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 10);

/// The QEMU backend, DHCP server and mirror that real guests need. Dropping it stops the servers.
pub(crate) struct GuestEnvironment {
    pub backend: Arc<Qemu>,
    pub mirror: Arc<Mirror>,
    /// The variables for the cluster template.
    pub variables: Vec<(&'static str, String)>,
    _dhcp: Process,
    _servers: JoinSet<std::io::Result<()>>,
}

pub(crate) use network::isolate;

impl GuestEnvironment {
    pub async fn start(host: &Host) -> Result<Self> {
        let images = tokio::task::spawn_blocking(images::ensure).await??;
        let mirror = Arc::<Mirror>::default();
        let for_proxmox = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", for_proxmox.local_addr()?);
        let for_guests = TcpListener::bind((GATEWAY, 80)).await?;
        let mut servers = JoinSet::new();
        let files = axum::Router::new().fallback_service(ServeDir::new(&images));
        servers.spawn(axum::serve(for_proxmox, files).into_future());
        servers.spawn(axum::serve(for_guests, mirror.router(&images)).into_future());

        let checksum = std::fs::read_to_string(images.join("stock.img.sha256"))?;
        let variables = vec![
            ("IMAGE_URL", format!("{url}/stock.img")),
            ("IMAGE_CHECKSUM", checksum.trim().to_owned()),
            ("REGISTRY_MIRROR", format!("http://{GATEWAY}")),
            ("KUBERNETES_BINARIES_URL", format!("http://{GATEWAY}/release")),
            ("CNI_URL", format!("http://{GATEWAY}{}", offline::CNI_PATH)),
            ("IP_RANGE", "198.18.0.20-198.18.0.49".to_owned()),
            ("IP_GATEWAY", GATEWAY.to_string()),
            ("NAME_SERVERS", GATEWAY.to_string()),
            ("CONTROLPLANE_HOST", CONTROL_PLANE.to_string()),
            ("CONTROLPLANE_PORT", "6443".to_owned()),
            // Emulation on two cores has no more to give.
            ("WORKER_CPU", "1".to_owned()),
            ("WORKER_MEMORY", "2048".to_owned()),
        ];
        let backend = Qemu {
            folder: host.folder.join("qemu"),
            logs: host.folder.join("logs"),
            process_group: host.processes.group()?,
        };
        Ok(Self {
            backend: backend.into(),
            mirror,
            variables,
            _dhcp: network::serve_dhcp(host)?,
            _servers: servers,
        })
    }
}
