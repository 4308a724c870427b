//! Runs a simulated Proxmox VE cluster with idle guests until interrupted.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use capve_simulator::{IdleGuests, Profile, Release, Server, Simulator, Timing, blank_qcow2};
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
    /// Add the shared storages `ceph`, for disks, and `nfs`, for files.
    #[arg(long, conflicts_with = "setup")]
    shared_storage: bool,
    /// How long things take.
    #[arg(long, default_value = "quick")]
    timing: Pace,
    /// Change one duration of --timing, as in `copy=40`; may be repeated.
    #[arg(long, value_name = "NAME=SECONDS", value_parser = parse_time)]
    time: Vec<(usize, Duration)>,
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

#[derive(Clone, Copy, clap::ValueEnum)]
enum Pace {
    /// For tests and demos
    Quick,
    /// What CAPVE's benchmark assumes of a real host
    Benchmark,
}

/// The duration's place in `Timing::named`, and its value.
fn parse_time(text: &str) -> Result<(usize, Duration), String> {
    let (name, seconds) = text.split_once('=').unwrap_or((text, ""));
    let names = Timing::default().named().map(|(name, _)| name);
    let place = names.iter().position(|known| *known == name);
    let seconds = seconds.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    Ok((
        place.ok_or_else(|| format!("the name must be one of {}", names.join(", ")))?,
        Duration::from_secs_f64(seconds.ok_or("the seconds must be from 0.001 to 86400")?),
    ))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let mut profile = match options.setup {
        Some(Setup::Standalone) => Profile::standalone(),
        Some(Setup::Stock8) => Profile::stock_8_4(),
        Some(Setup::SharedStorage) => Profile::shared_storage(),
        None => Profile::cluster(options.release, options.nodes),
    };
    if options.shared_storage {
        profile = profile.with_shared_storages();
    }
    if let Pace::Benchmark = options.timing {
        profile.timing = Timing::benchmark();
    }
    for (place, duration) in options.time {
        *profile.timing.named()[place].1 = duration;
    }
    let guests = Arc::new(IdleGuests(profile.timing.agent));
    let simulator = Simulator::new(profile, guests)?;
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
