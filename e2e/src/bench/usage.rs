//! What the kernel says of one of our processes.

use std::{fs, os::unix::fs::FileExt};

use anyhow::{Context, Result};

use crate::Process;

/// The ticks in a second of CPU time in `/proc`. Linux reports 100, whatever its own tick.
const TICKS: f64 = 100.0;

pub fn cpu_seconds(process: &Process) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id()))?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let user_and_system = fields.skip(11).take(2).map(str::parse::<f64>);
    Ok(user_and_system.sum::<Result<f64, _>>()? / TICKS)
}

/// The process's peak resident memory, in MiB.
pub fn peak_mib(process: &Process) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(kib.context("no VmHWM")?.trim().parse::<f64>()? / 1024.0)
}

/// Whether `text` is anywhere in the process's writable memory, freed parts included.
pub fn remembers(process: &Process, text: &str) -> Result<bool> {
    let memory = fs::File::open(format!("/proc/{}/mem", process.id()))?;
    for line in fs::read_to_string(format!("/proc/{}/maps", process.id()))?.lines() {
        let Some((start, end)) =
            line.split_once(" rw").and_then(|(range, _)| range.split_once('-'))
        else {
            continue;
        };
        let (start, end) = (u64::from_str_radix(start, 16)?, u64::from_str_radix(end, 16)?);
        let mut bytes = vec![0; (end - start).try_into()?];
        memory.read_exact_at(&mut bytes, start)?;
        if bytes.windows(text.len()).any(|window| window == text.as_bytes()) {
            return Ok(true);
        }
    }
    Ok(false)
}
