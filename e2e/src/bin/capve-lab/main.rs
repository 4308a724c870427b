//! The commands behind `make lab`, `make lab-down` and `make demo`. Run it in the checkout's root.

mod background;
mod demo;

use anyhow::Result;
use capve_e2e::{external_etcd, tools::Tools};
use clap::Parser;

/// Runs Kubernetes, Cluster API and CAPVE on this machine, against a simulated Proxmox.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Start the lab in the background
    Up,
    /// Stop the lab, and keep its logs
    Down,
    /// Start the lab, and create a cluster in it
    Demo,
    /// Build the lab's programs, unless they are in the cache
    Tools,
    /// Read a generated cluster, and print it with the external etcd that modelled guests need
    ExternalEtcd,
    /// Run the lab in the foreground
    #[command(hide = true)]
    Serve,
}

#[tokio::main]
async fn main() -> Result<()> {
    match Command::parse() {
        Command::Up => {
            background::up().await?;
            println!(
                "The lab is up; Proxmox is simulated. Use it with `. .lab/env`, and stop it with `make lab-down`."
            );
        }
        Command::Down => background::down().await?,
        Command::Demo => demo::run(&background::up().await?).await?,
        Command::Tools => drop(Tools::ensure()?),
        Command::ExternalEtcd => {
            print!("{}", external_etcd::patch(&std::io::read_to_string(std::io::stdin())?)?)
        }
        Command::Serve => background::serve().await?,
    }
    Ok(())
}
