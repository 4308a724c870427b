//! The record of a background worker.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

pub struct Task {
    pub node: String,
    pub pid: usize,
    pub started: i64,
    pub kind: &'static str,
    pub subject: String,
    pub caller: String,
    /// The time and the exit status, once it has stopped.
    pub ended: Option<(i64, String)>,
    /// Its start and end, counted from the simulator's start.
    pub seconds: (f64, Option<f64>),
    pub output: Vec<Output>,
}

/// A part of a task's log.
pub enum Output {
    Line(String),
    /// Lines that tell of progress: the transfer, its start, and how long it takes.
    Progress(Transfer, Instant, Duration),
}

#[derive(Clone, Copy)]
pub enum Transfer {
    Download,
    Copy,
}

impl Transfer {
    /// The log line at `percent` of a transfer of 3,200 MiB.
    fn line(self, percent: u32) -> String {
        match self {
            Self::Download => {
                format!(
                    "{:>6}K{} {percent:>2}% 50.0M 1s",
                    (percent - 1) << 15,
                    " ........".repeat(4)
                )
            }
            Self::Copy => format!("transferred {}.0 MiB of 3.1 GiB ({percent}.00%)", percent * 32),
        }
    }
}

/// A line of the task log. Its times are counted from the simulator's start.
#[derive(Clone, Debug, Serialize)]
pub struct LoggedTask {
    pub node: String,
    pub kind: &'static str,
    pub subject: String,
    pub user: String,
    pub started: f64,
    pub ended: Option<f64>,
    pub status: Option<String>,
}

impl Task {
    pub fn upid(&self) -> String {
        let Self { node, pid, started, kind, subject, caller, .. } = self;
        format!("UPID:{node}:{pid:08X}:{pid:08X}:{started:08X}:{kind}:{subject}:{caller}:")
    }

    pub fn logged(&self) -> LoggedTask {
        LoggedTask {
            node: self.node.clone(),
            kind: self.kind,
            subject: self.subject.clone(),
            user: self.caller.clone(),
            started: self.seconds.0,
            ended: self.seconds.1,
            status: self.ended.clone().map(|(_, status)| status),
        }
    }

    /// The task's log so far, which ends with its exit status once it has one.
    pub fn log(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for output in &self.output {
            match output {
                Output::Line(line) => lines.push(line.clone()),
                Output::Progress(kind, start, time) => {
                    let done =
                        (1..=100).take_while(|percent| start.elapsed() * 100 >= *time * *percent);
                    lines.extend(done.map(|percent| kind.line(percent)));
                }
            }
        }
        match self.ended.as_ref().map(|(_, status)| status.as_str()) {
            Some(status) if status == "OK" || status.starts_with("WARNINGS: ") => {
                lines.push(format!("TASK {status}"));
            }
            Some(status) => lines.push(format!("TASK ERROR: {status}")),
            None => {}
        }
        lines
    }

    /// The fields that every view of a task has.
    pub fn describe(&self) -> Value {
        let mut fields = json!({
            "upid": self.upid(), "node": self.node, "pid": self.pid, "pstart": self.pid,
            "starttime": self.started, "type": self.kind, "id": self.subject, "user": self.caller,
        });
        if let Some((user, token)) = self.caller.split_once('!') {
            (fields["user"], fields["tokenid"]) = (user.into(), token.into());
        }
        fields
    }
}
