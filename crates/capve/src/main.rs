//! The `capve` command.
//!
//! This crate offers no interface other than its command line.

mod leader;
mod logging;
mod manager;
mod probes;

use clap::{Parser, Subcommand};

/// Cluster API provider for Proxmox VE.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the controllers, with the credentials of the Pod or of KUBECONFIG
    Manager(manager::Options),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Arguments::parse().command {
        Command::Manager(options) => manager::run(options).await,
    }
}
