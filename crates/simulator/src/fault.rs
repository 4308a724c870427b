//! Faults as data: which requests go wrong, and how.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::sleep;

use crate::{
    api::Call,
    error::{Result, die},
    locks,
};

/// A fault: of the requests that match, `skip` pass, and the next `times` suffer the effect.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// A regular expression, searched for in `METHOD /path`.
    pub request: String,
    #[serde(default)]
    pub skip: u32,
    pub times: u32,
    pub effect: Effect,
    /// The only caller whose requests match, if set.
    pub user: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Effect {
    /// The connection closes, and nothing is done.
    Drop,
    /// The request is carried out, and the connection closes.
    LoseReply,
    /// The connection closes, and the request is carried out this many seconds later.
    LandLate(u64),
    /// 595: nothing is done.
    NotForwarded,
    /// 596 after 30 s, although the request is carried out.
    TimeOut,
    /// An error arrives without its message, as from an older release through a proxy.
    StripReason,
    /// Every ticket has expired by the time the request arrives.
    ExpireTickets,
    /// The work waits for a lock, and gives up.
    LockTimeout,
    /// The work fails before it has changed anything that lasts.
    FailTask,
    /// The task does its work, and still ends with an error.
    FailTaskAfterWork,
    /// The work takes this many seconds longer.
    SlowTask(u64),
    /// The task ends with `WARNINGS: 1`.
    Warnings,
    /// Disks cannot be freed.
    KeepDisks,
    /// The storage fills up while a disk is copied to it.
    DiskFull,
}

#[derive(Default)]
pub(crate) struct Faults(Vec<(regex::Regex, Fault)>);

impl Faults {
    pub fn add(&mut self, fault: Fault) -> std::result::Result<(), regex::Error> {
        self.0.push((regex::Regex::new(&fault.request)?, fault));
        Ok(())
    }

    /// The effect on one request. The oldest fault that is due wins.
    pub fn strike(&mut self, request: &str, user: &str) -> Option<Effect> {
        self.0.retain(|(_, fault)| fault.times > 0);
        let matching = self.0.iter_mut().filter(|(pattern, fault)| {
            fault.user.as_ref().is_none_or(|only| only == user) && pattern.is_match(request)
        });
        for (_, fault) in matching {
            if fault.skip == 0 {
                fault.times -= 1;
                return Some(fault.effect);
            }
            fault.skip -= 1;
        }
        None
    }
}

impl Call {
    /// The point in a call's work where a fault can slow it down or fail it.
    pub(crate) async fn suffer(&self) -> Result<()> {
        match self.effect {
            Some(Effect::SlowTask(seconds)) => sleep(Duration::from_secs(seconds)).await,
            Some(Effect::FailTask) => die!("command failed: exit code 5"),
            Some(Effect::LockTimeout) => {
                sleep(Duration::from_secs(locks::USUAL_WAIT)).await;
                return Err(locks::config_timeout(self.vmid()).into());
            }
            _ => {}
        }
        Ok(())
    }
}
