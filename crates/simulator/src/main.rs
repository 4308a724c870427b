//! Runs a simulated Proxmox VE cluster with silent guests until interrupted.

use std::{path::PathBuf, sync::Arc};

use anyhow::Context;
use capve_simulator::{Profile, Release, Server, SilentGuests, Simulator, blank_qcow2};
use clap::Parser;
use sha2::{Digest, Sha256};

const TOKEN: &str = "root@pam!simulator";

/// Simulates the Proxmox VE API on 127.0.0.1, and prints the variables that reach it.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The port to listen on; 0 takes a free one.
    #[arg(long, default_value_t = 8006)]
    port: u16,
    /// The release of Proxmox VE to behave like.
    #[arg(long, default_value = "9")]
    release: Release,
    /// The number of nodes; 1 is a standalone host.
    #[arg(long, default_value_t = 3)]
    nodes: usize,
    /// A likely set-up, in place of --release and --nodes.
    #[arg(long, conflicts_with_all = ["release", "nodes"])]
    setup: Option<Setup>,
    /// Where to write the cluster's CA certificate.
    #[arg(long)]
    ca_file: PathBuf,
    /// The URL at which downloads find a stand-in cloud image. It is never dialled.
    #[arg(long, default_value = "https://images.example/cloud.img")]
    image_url: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Setup {
    /// One small host on ZFS
    Standalone,
    /// Three nodes of 8.4, whose storages do not allow `import`
    #[value(name = "stock-8.4")]
    Stock8,
    /// Three nodes with Ceph and NFS
    SharedStorage,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let profile = match options.setup {
        Some(Setup::Standalone) => Profile::standalone(),
        Some(Setup::Stock8) => Profile::stock_8_4(),
        Some(Setup::SharedStorage) => Profile::shared_storage(),
        None => Profile::cluster(options.release, options.nodes),
    };
    let simulator = Simulator::new(profile, Arc::new(SilentGuests))?;
    let image = blank_qcow2(2 << 30);
    simulator.publish(&options.image_url, image.clone());
    let server = Server::start(simulator.clone(), options.port).await?;
    std::fs::write(&options.ca_file, simulator.ca_pem())
        .with_context(|| format!("cannot write {}", options.ca_file.display()))?;

    for (name, value) in [
        ("PROXMOX_URL", server.url()),
        ("PROXMOX_CA_FILE", std::path::absolute(&options.ca_file)?.display().to_string()),
        ("PROXMOX_TOKENID", TOKEN.to_owned()),
        ("PROXMOX_SECRET", simulator.add_token(TOKEN)),
        ("PROXMOX_ROOT_PASSWORD", simulator.root_password()),
        ("IMAGE_URL", options.image_url),
        ("IMAGE_CHECKSUM", hex::encode(Sha256::digest(image))),
    ] {
        println!("export {name}='{}'", value.replace('\'', r"'\''"));
    }
    Ok(tokio::signal::ctrl_c().await?)
}
