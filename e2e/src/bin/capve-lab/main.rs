//! The commands behind `make lab`, `make demo` and their like. Run it in the checkout's root.

mod background;
mod demo;

use anyhow::{Context, Result, ensure};
use capve_e2e::{
    Guests, bench, real, smoke_test,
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
    /// Whether to simulate Proxmox, or to be the management cluster of a real one
    #[arg(long, global = true, default_value = "simulated")]
    proxmox: Proxmox,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Proxmox {
    Simulated,
    Real,
}

#[derive(Subcommand)]
enum Command {
    /// Start the lab in the background
    Up,
    /// Stop the lab, and keep its logs
    Down,
    /// Start the lab, and create a cluster in it
    Demo,
    /// Create, scale, roll and delete a cluster on the Proxmox of the CAPVE_E2E_* variables
    E2eProxmox,
    /// Measure the `capve` beside this program against a simulated Proxmox
    Bench {
        /// Default: all
        #[arg(value_delimiter = ',')]
        cases: Vec<bench::Case>,
    },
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
    let Arguments { guests, proxmox, command } = Arguments::parse();
    let simulated = (proxmox == Proxmox::Simulated).then_some(guests);
    ensure!(
        simulated.is_some()
            || (guests == Guests::Modelled && matches!(command, Command::Up | Command::Serve)),
        "PROXMOX=real goes with `make lab` alone, and with no GUESTS"
    );
    match command {
        Command::Up => {
            let shell = background::up(simulated).await?;
            if simulated.is_none() && std::env::var_os("PROXMOX_URL").is_some() {
                // Only advice: the lab must also start while Proxmox is away.
                std::process::Command::new(shell.bin.join("capve")).arg("check").status()?;
            }
            let kind = if simulated.is_some() { "; Proxmox is simulated" } else { "" };
            println!(
                "The lab is up{kind}. Use it with `. .lab/env`, and stop it with `make lab-down`."
            );
        }
        Command::E2eProxmox => smoke_test::run(&background::settings(".lab-e2e", None)?).await?,
        Command::Bench { cases } => {
            bench::run(&background::settings(".lab-bench", Some(guests))?, &cases).await?
        }
        Command::Down => background::down().await?,
        Command::Demo => demo::run(&background::up(simulated).await?).await?,
        Command::Tools => {
            prepare(guests)?;
            tools::kubernetes_program("kubeadm")?;
            tools::ignition_2_validator()?;
        }
        Command::Adapt => {
            let shell =
                background::read_shell().context("no lab is up in this folder; run `make lab`")?;
            print!("{}", shell.adapt(&std::io::read_to_string(std::io::stdin())?)?);
        }
        Command::Serve => background::serve(simulated).await?,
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
