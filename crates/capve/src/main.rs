//! The `capve` command.
//!
//! This crate offers no interface other than its command line.

mod commands;
mod diagnostics;
mod duration;
mod files;
mod installation;
mod leader;
mod listen_address;
mod logging;
mod manager;
mod probes;
mod provider_conflict;
mod scheduler_config;
mod tls;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{Exit, check, convert, drain, migrate, output, plan, rebalance, role, vms};

const ABOUT_THE_ENVIRONMENT: &str = "\
check, plan and vms change nothing. They reach Proxmox with these variables:
  PROXMOX_URL                       Any node, such as https://pve1.example:8006
  PROXMOX_TOKENID, PROXMOX_SECRET   The API token; or PROXMOX_USER and PROXMOX_PASSWORD
  PROXMOX_CA_BASE64                 The API's CA; or PROXMOX_CA_FILE, or PROXMOX_FINGERPRINT

Exit codes:
  0  All is well
  1  A check failed, a machine does not fit, or there are orphans
  2  An argument, variable or file cannot be used
  3  Proxmox or Kubernetes did not answer, or refused";

const ABOUT_MOVES: &str = "\
The manager does the work. This command asks for it in the management cluster of KUBECONFIG.

Exit codes:
  0  It is done; after a drain, the node is safe to reboot
  1  Some VM stays, or the time is up
  2  An argument cannot be used, or there is no such node
  3  Kubernetes, the manager or Proxmox did not answer, or refused";

const ABOUT_CONVERSION: &str = "\
Each field that is left out, or has no equal, is named on standard error.

Exit codes:
  0  All is converted
  1  There is an obstacle, so the result must not be applied
  2  An argument or file cannot be used";

const ABOUT_MIGRATION: &str = "\
With neither --apply nor --back, it only reports. It needs clusterctl, set up to install CAPVE.

Exit codes:
  0  Nothing stands in the way, or it is done
  1  There is an obstacle, or CAPVE's manager has not come up
  2  An argument or file cannot be used
  3  Kubernetes did not answer, or refused; run it again to go on";

/// Cluster API provider for Proxmox VE.
#[derive(Parser)]
#[command(version, after_help = ABOUT_THE_ENVIRONMENT)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print the commands that make a user, a token and a storage for CAPVE in Proxmox
    Role(role::Options),
    /// Check that Proxmox has all that a cluster needs, and say how to fix what it lacks
    #[command(after_help = ABOUT_THE_ENVIRONMENT)]
    Check(check::Options),
    /// Show where each machine of a cluster would go, and what would be downloaded
    #[command(after_help = ABOUT_THE_ENVIRONMENT)]
    Plan(plan::Options),
    /// List what CAPVE has made in Proxmox, and whose it is
    #[command(after_help = ABOUT_THE_ENVIRONMENT)]
    Vms(vms::Options),
    /// Close a Proxmox node to new VMs
    #[command(after_help = ABOUT_MOVES)]
    Cordon(drain::NodeOptions),
    /// Close a Proxmox node, and migrate CAPVE's VMs off it
    #[command(after_help = ABOUT_MOVES)]
    Drain(drain::Options),
    /// Open a Proxmox node again, and end its drain
    #[command(after_help = ABOUT_MOVES)]
    Uncordon(drain::NodeOptions),
    /// Restore the spread of VMs and their required rules, with the fewest migrations
    #[command(after_help = ABOUT_MOVES)]
    Rebalance(rebalance::Options),
    /// Turn manifests for CAPMOX into manifests for CAPVE
    #[command(after_help = ABOUT_CONVERSION)]
    Convert(convert::Options),
    /// Move the management cluster of KUBECONFIG from CAPMOX or CAPPX to CAPVE, with no VM restarted
    #[command(after_help = ABOUT_MIGRATION)]
    Migrate(migrate::Options),
    /// Run the controllers, with the credentials of the Pod or of KUBECONFIG
    Manager(manager::Options),
    /// Print a completion script, as in `source <(capve completion bash)`
    Completion { shell: clap_complete::Shell },
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let result = match Arguments::parse().command {
        Command::Manager(options) => {
            return manager::run(options).await.map(|()| ExitCode::SUCCESS);
        }
        Command::Role(options) => role::run(options),
        Command::Check(options) => check::run(options).await,
        Command::Plan(options) => plan::run(options).await,
        Command::Vms(options) => vms::run(options).await,
        Command::Cordon(options) => drain::cordon(options).await,
        Command::Drain(options) => drain::drain(options).await,
        Command::Uncordon(options) => drain::uncordon(options).await,
        Command::Rebalance(options) => rebalance::run(options).await,
        Command::Convert(options) => convert::run(options),
        Command::Migrate(options) => migrate::run(options).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "capve", &mut script);
            output::print(String::from_utf8_lossy(&script)).map(|()| Exit::Well)
        }
    };
    Ok(result.unwrap_or_else(|error| Exit::report(&error)).into())
}
