//! The commands behind `make lab`, `make lab-down` and `make demo`. Run it in the checkout's root.

mod background;
mod demo;

use anyhow::{Context, Result};
use capve_e2e::{
    Guests, real,
    tools::{self, Tools},
};
use clap::{Parser, Subcommand};

/// Runs Kubernetes, Cluster API and CAPVE on this machine, against a simulated Proxmox.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// What runs in the VMs
    #[arg(long, global = true, default_value = "modelled")]
    guests: Guests,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the lab in the background
    Up,
    /// Stop the lab, and keep its logs
    Down,
    /// Start the lab, and create a cluster in it
    Demo,
    /// Build what the tests need, unless it is in the cache
    Tools,
    /// Read a generated cluster, and print it with the changes that the lab's guests need
    Adapt,
    /// Run the lab in the foreground
    #[command(hide = true)]
    Serve,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { guests, command } = Arguments::parse();
    match command {
        Command::Up => {
            background::up(guests).await?;
            println!(
                "The lab is up; Proxmox is simulated. Use it with `. .lab/env`, and stop it with `make lab-down`."
            );
        }
        Command::Down => background::down().await?,
        Command::Demo => demo::run(&background::up(guests).await?).await?,
        Command::Tools => {
            prepare(guests)?;
            tools::kubernetes_program("kubeadm")?;
        }
        Command::Adapt => {
            let shell =
                background::read_shell().context("no lab is up in this folder; run `make lab`")?;
            print!("{}", shell.adapt(&std::io::read_to_string(std::io::stdin())?)?);
        }
        Command::Serve => background::serve(guests).await?,
    }
    Ok(())
}

/// Builds what a lab needs, while there is still a network and a terminal for progress.
fn prepare(guests: Guests) -> Result<()> {
    match guests {
        Guests::Modelled => Tools::ensure().map(drop),
        Guests::Real => real::ensure_images().map(drop),
    }
}
