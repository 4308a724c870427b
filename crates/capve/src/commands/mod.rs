//! The operator's commands.

mod capmox;
pub mod check;
mod connect;
pub mod convert;
pub mod drain;
mod examination;
mod findings;
mod manifest;
pub mod migrate;
mod moves;
pub mod output;
mod owners;
pub mod plan;
pub mod rebalance;
pub mod role;
mod target;
mod trust;
pub mod vms;

use std::process::ExitCode;

/// How a command ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Well = 0,
    /// The command did its work, and found something wrong.
    Found = 1,
    /// As clap ends on a bad argument.
    BadInput = 2,
    NoAnswer = 3,
}

/// Marks an error as Proxmox's or Kubernetes'. Any other is in what the user gave.
#[derive(Debug)]
struct NoAnswer(String);

impl std::fmt::Display for NoAnswer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for NoAnswer {}

impl From<capve_proxmox::Error> for NoAnswer {
    fn from(error: capve_proxmox::Error) -> Self {
        use capve_proxmox::Error;
        match error {
            // The remedies for these depend on where the settings came from.
            Error::Unreachable(_) | Error::Untrusted(_) | Error::Unauthorized(_) => {
                Self(format!("{error}; `capve check` says what to do"))
            }
            other => Self(capve_diagnosis::ConditionDetail::from(other).message),
        }
    }
}

impl Exit {
    pub fn report(error: &anyhow::Error) -> Self {
        eprintln!("error: {error:#}");
        if error.is::<NoAnswer>() { Self::NoAnswer } else { Self::BadInput }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}
