//! Tasks: Proxmox's background workers.

use std::{fmt, str::FromStr};

use serde::Deserialize;
use serde_with::DeserializeFromStr;

use crate::{
    Client, Error, InvalidValue, NodeName, Params, Route, TaskFailure, VmId, client::Call,
    error::one_line,
};

/// The name of a task, which also tells where it runs and what it is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash, DeserializeFromStr)]
pub struct Upid {
    text: String,
    /// The only node that knows the task's state.
    pub node: NodeName,
    /// Seconds since 1970 by that node's clock.
    pub started: u64,
    /// Such as `qmcreate`.
    pub kind: String,
    /// A VMID, a file name or nothing, depending on the kind.
    pub subject: String,
    pub user: String,
}

impl Upid {
    /// Whether the task is of the user of `caller`, with any of that user's tokens or none.
    pub fn is_by(&self, caller: &str) -> bool {
        self.user.split('!').next() == caller.split('!').next()
    }
}

impl FromStr for Upid {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || InvalidValue::new(text, "a task ID");
        let fields: Vec<_> = text.split(':').collect();
        let ["UPID", node, _pid, _pstart, started, kind, subject, user, ""] = fields[..] else {
            return Err(invalid());
        };
        Ok(Self {
            text: text.to_owned(),
            node: node.parse()?,
            started: u64::from_str_radix(started, 16).map_err(|_| invalid())?,
            kind: kind.to_owned(),
            subject: subject.to_owned(),
            user: user.to_owned(),
        })
    }
}

impl fmt::Display for Upid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// How a task ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TaskOutcome {
    Succeeded { warnings: u32 },
    Failed(TaskFailure),
}

impl TaskOutcome {
    /// Whether it gave up waiting for a storage's lock.
    pub fn is_lock_timeout(&self) -> bool {
        matches!(self, Self::Failed(failure) if failure.is_lock_timeout())
    }

    fn from_exit_status(status: &str) -> Self {
        match status.strip_prefix("WARNINGS: ").map(str::parse) {
            Some(Ok(warnings)) => Self::Succeeded { warnings },
            _ if status == "OK" => Self::Succeeded { warnings: 0 },
            _ => Self::Failed(TaskFailure(one_line(status))),
        }
    }
}

/// A row of a task list.
#[derive(Clone, Debug, Deserialize)]
pub struct TaskEntry {
    pub upid: Upid,
    status: Option<String>,
}

impl TaskEntry {
    /// The task's outcome, or `None` while it runs.
    pub fn outcome(&self) -> Option<TaskOutcome> {
        let status = self.status.as_deref().filter(|status| !matches!(*status, "" | "RUNNING"));
        status.map(TaskOutcome::from_exit_status)
    }
}

/// Which of a node's tasks to list.
#[derive(Clone, Copy, Debug)]
pub enum TaskFilter {
    /// Running or finished, started at or after this time.
    Since(u64),
    /// Running or finished, about this VMID.
    On(VmId),
    /// Running or finished, of this kind.
    OfKind(&'static str),
    RunningOn(VmId),
    RunningOfKind(&'static str),
}

impl Client {
    /// The newest 1,000 matching tasks of `node`.
    pub async fn tasks(
        &self,
        node: &NodeName,
        filter: TaskFilter,
    ) -> Result<Vec<TaskEntry>, Error> {
        let params = Params::new().with("limit", 1000u32).with("source", "active");
        let params = match filter {
            TaskFilter::Since(time) => params.with("source", "all").with("since", time),
            TaskFilter::On(vmid) => params.with("source", "all").with("vmid", vmid),
            TaskFilter::OfKind(kind) => params.with("source", "all").with("typefilter", kind),
            TaskFilter::RunningOn(vmid) => params.with("vmid", vmid),
            TaskFilter::RunningOfKind(kind) => params.with("typefilter", kind),
        };
        self.send(Call::on(Route::Tasks, node).params(&params)).await
    }

    /// The latest few tasks of every node.
    pub async fn recent_tasks(&self) -> Result<Vec<TaskEntry>, Error> {
        self.send(Call::new(Route::ClusterTasks)).await
    }

    /// The task's outcome, or `None` while it runs.
    pub async fn task_outcome(&self, upid: &Upid) -> Result<Option<TaskOutcome>, Error> {
        #[derive(Deserialize)]
        struct Status {
            exitstatus: Option<String>,
        }

        let status: Status =
            self.send(Call::on(Route::TaskStatus, &upid.node).path("{upid}", upid)).await?;
        Ok(status.exitstatus.as_deref().map(TaskOutcome::from_exit_status))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_are_a_success() {
        let outcome = TaskOutcome::from_exit_status;
        assert_eq!(outcome("OK"), TaskOutcome::Succeeded { warnings: 0 });
        assert_eq!(outcome("WARNINGS: 2"), TaskOutcome::Succeeded { warnings: 2 });
        assert_eq!(
            outcome("unexpected status"),
            TaskOutcome::Failed(TaskFailure("unexpected status".into()))
        );
    }

    #[test]
    fn a_upid_may_have_no_subject() {
        let upid: Upid = "UPID:pve2:0000A1B2:1000000FF:00000010:imgcopy::a@pve!t:".parse().unwrap();
        assert_eq!((upid.node.as_str(), upid.started, &*upid.subject), ("pve2", 16, ""));
        assert!("UPID:pve2:1".parse::<Upid>().is_err());
    }
}
