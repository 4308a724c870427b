//! `make bench`: the manager against a real API server and a simulated Proxmox.
//!
//! Every figure comes from the simulator's logs, the API server or the kernel.

mod burst;
mod chart;
mod floor;
mod guests;
mod hanging;
mod kubernetes;
mod life;
mod placement;
mod rest;
mod stage;
mod table;
mod usage;

use std::fs;

use anyhow::Result;
use clap::ValueEnum;

use self::{stage::Stage, table::Table};
use crate::{Guests, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Case {
    /// 1 and 100 machines on LVM-thin
    Local,
    /// 100 machines on a shared storage
    Shared,
    /// The requests in the whole lives of 1 and 100 machines
    Life,
    /// 90 machines beside a node, a storage or a site that hangs
    Hanging,
    /// 1,000 settled machines, and a restart
    Rest,
    /// The same, and then 10,000
    Scale,
    /// One placement among 10,000 VMs
    Placement,
    /// Real workers from a prepared and from a stock image; needs root
    Guests,
}

/// Prints a table, and writes a chart into the settings' folder. With real guests, it only adds their rows.
pub async fn run(settings: &Settings, cases: &[Case]) -> Result<()> {
    if settings.guests == Some(Guests::Real) {
        clear(settings)?;
        return guests::run(settings, &Table).await;
    }
    let wants = |case| cases.is_empty() || cases.contains(&case);
    let (table, mut panels) = (Table::start(), Vec::new());
    for (case, storage) in [(Case::Local, "local-lvm"), (Case::Shared, "ceph")] {
        if wants(case) {
            panels.push(burst::run(&Stage::start(settings).await?, storage, &table).await?);
        }
    }
    if wants(Case::Life) {
        life::run(&Stage::start(settings).await?, &table).await?;
    }
    if wants(Case::Hanging) {
        hanging::run(&Stage::start(settings).await?, &table).await?;
    }
    if wants(Case::Rest) || wants(Case::Scale) {
        let thousand = rest::run(&Stage::start(settings).await?, &table).await?;
        if wants(Case::Scale) {
            rest::run_tenfold(&Stage::start(settings).await?, &thousand, &table).await?;
        }
    }
    if wants(Case::Placement) {
        placement::run(&table).await?;
    }
    if wants(Case::Guests) {
        guests::run_isolated()?;
    }
    if !panels.is_empty() {
        let path = settings.folder.join("performance.svg");
        fs::write(&path, chart::draw(&panels))?;
        eprintln!("The chart is {}", path.display());
    }
    Ok(())
}

/// Removes what an earlier case has left in the settings' folder.
fn clear(settings: &Settings) -> Result<()> {
    if settings.folder.exists() {
        fs::remove_dir_all(&settings.folder)?;
    }
    Ok(())
}
