//! The record of a background worker.

use serde_json::{Value, json};

pub struct Task {
    pub node: String,
    pub pid: usize,
    pub started: i64,
    pub kind: &'static str,
    pub subject: String,
    pub caller: String,
    /// The time and the exit status, once it has stopped.
    pub ended: Option<(i64, String)>,
}

impl Task {
    pub fn upid(&self) -> String {
        let Self { node, pid, started, kind, subject, caller, .. } = self;
        format!("UPID:{node}:{pid:08X}:{pid:08X}:{started:08X}:{kind}:{subject}:{caller}:")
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
