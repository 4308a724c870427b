//! Runs the background part of a call as a task (`RESTEnvironment::fork_worker`).

use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    Effect,
    api::Call,
    error::Result,
    model::task::{Output, Task, Transfer},
};

/// The number of warnings that a successful task logged.
pub type Warnings = u32;

impl Call {
    /// Waits for `time`, while the task's log shows the transfer's progress.
    pub async fn transfer(&self, kind: Transfer, time: Duration) {
        self.output(Output::Progress(kind, Instant::now(), time));
        sleep(time).await;
    }

    /// Adds a line to the log of its task, if it has one.
    pub fn print(&self, line: impl Into<String>) {
        self.output(Output::Line(line.into()));
    }

    /// Adds a line that starts with the time, as a migration's do (`AbstractMigrate::log`).
    pub fn log(&self, line: &str) {
        let now = jiff::Timestamp::from_second(self.simulator.now()).unwrap_or_default();
        self.print(format!("{} {line}", now.strftime("%F %T")));
    }

    fn output(&self, output: Output) {
        if let Some(index) = self.task {
            self.state().tasks[index].output.push(output);
        }
    }

    /// Starts `work` on the node that the call names, and returns its UPID.
    pub fn fork<F>(
        self,
        kind: &'static str,
        subject: impl ToString,
        work: impl FnOnce(Self) -> F,
    ) -> Value
    where
        F: Future<Output = Result<Warnings>> + Send + 'static,
    {
        let node = self.node().to_owned();
        self.fork_on(node, kind, subject, work)
    }

    pub fn fork_on<F>(
        self,
        node: String,
        kind: &'static str,
        subject: impl ToString,
        work: impl FnOnce(Self) -> F,
    ) -> Value
    where
        F: Future<Output = Result<Warnings>> + Send + 'static,
    {
        let simulator = self.simulator.clone();
        let (index, upid) = {
            let tasks = &mut simulator.state.lock().tasks;
            let index = tasks.len();
            let (subject, caller, started) =
                (subject.to_string(), self.caller.clone(), simulator.now());
            tasks.push(Task {
                node,
                pid: 1000 + index,
                started,
                kind,
                subject,
                caller,
                ended: None,
                output: Vec::new(),
                seconds: (simulator.second(), None),
            });
            (index, tasks[index].upid())
        };
        let (effect, work) = (self.effect, work(Self { task: Some(index), ..self }));
        tokio::spawn(async move {
            let status = match work.await {
                Ok(_) if effect == Some(Effect::FailTaskAfterWork) => "got timeout".to_owned(),
                Ok(0) if effect == Some(Effect::Warnings) => "WARNINGS: 1".to_owned(),
                Ok(0) => "OK".to_owned(),
                Ok(warnings) => format!("WARNINGS: {warnings}"),
                Err(error) => error.flatten().replace('\n', " "),
            };
            if let Some(task) = simulator.state.lock().tasks.get_mut(index) {
                task.ended = Some((simulator.now(), status));
                task.seconds.1 = Some(simulator.second());
            }
            simulator.task_ends.notify_waiters();
        });
        upid.into()
    }
}
