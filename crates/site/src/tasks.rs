//! Waits for tasks, with one list call for each node that has any.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_proxmox::{Client, Error, NodeName, TaskEntry, TaskFilter, TaskOutcome, Upid};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::{Wake, limits::Permit};

const FASTEST_POLL: Duration = Duration::from_millis(200);
const SLOWEST_POLL: Duration = Duration::from_secs(3);
/// How long a task's node may fail to answer before those who wait are told.
const PATIENCE: Duration = Duration::from_secs(15);

/// A task that runs longer is reported, and still waited for.
pub const OVERDUE: Duration = Duration::from_secs(300);

/// How a task ended, or why that cannot be learnt. In the second case it may still be running.
pub type TaskEnd = Result<TaskOutcome, Error>;

/// A task that is being watched.
pub struct Task {
    pub upid: Upid,
    since: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    end: Option<TaskEnd>,
    waiting: Vec<Wake>,
    /// Given back when the task ends, even if its owner never looks again.
    _permit: Option<Permit>,
}

impl Task {
    /// The task's end. Until there is one, `wake` is kept and called when it comes.
    pub fn end(&self, wake: &Wake) -> Option<TaskEnd> {
        let mut state = self.state.lock();
        if state.end.is_none() && !state.waiting.iter().any(|waiting| Arc::ptr_eq(waiting, wake)) {
            state.waiting.push(wake.clone());
        }
        state.end.clone()
    }

    pub fn age(&self) -> Duration {
        self.since.elapsed()
    }

    /// Fails once it has run for so long that someone should look.
    pub fn check_age(&self) -> Result<(), crate::Error> {
        (self.age() < OVERDUE)
            .then_some(())
            .ok_or_else(|| crate::Error::Overdue(self.upid.clone().into()))
    }

    fn finish(&self, end: TaskEnd) {
        let before = std::mem::replace(
            &mut *self.state.lock(),
            State { end: Some(end), ..State::default() },
        );
        before.waiting.iter().for_each(|wake| wake());
    }
}

/// A node has an entry exactly while its poll runs.
#[derive(Clone, Default)]
pub struct TaskWatcher(Arc<Mutex<HashMap<NodeName, BusyNode>>>);

#[derive(Default)]
struct BusyNode {
    tasks: Vec<Arc<Task>>,
    arrival: Arc<Notify>,
}

impl TaskWatcher {
    pub fn watch(&self, client: &Client, upid: Upid, permit: Option<Permit>) -> Arc<Task> {
        let node = upid.node.clone();
        let state = Mutex::new(State { _permit: permit, ..State::default() });
        let task = Arc::new(Task { upid, since: Instant::now(), state });
        let mut nodes = self.0.lock();
        let busy = nodes.entry(node.clone()).or_default();
        if busy.tasks.is_empty() {
            tokio::spawn(self.clone().poll(client.clone(), node, busy.arrival.clone()));
        } else {
            busy.arrival.notify_one();
        }
        busy.tasks.push(task.clone());
        task
    }

    async fn poll(self, client: Client, node: NodeName, arrival: Arc<Notify>) {
        let mut answered = Instant::now();
        loop {
            sleep(FASTEST_POLL).await;
            let tasks = self.0.lock().get(&node).map(|busy| busy.tasks.clone()).unwrap_or_default();
            match check(&client, &node, &tasks).await {
                Ok(()) => answered = Instant::now(),
                Err(error) if answered.elapsed() > PATIENCE => {
                    tasks.iter().for_each(|task| task.finish(Err(error.clone())))
                }
                Err(_) => {}
            }
            let Some(youngest) = self.prune(&node) else { return };
            // The longer a task has run, the less a moment's delay matters.
            let _ = timeout((youngest / 10).min(SLOWEST_POLL), arrival.notified()).await;
        }
    }

    /// Forgets the tasks that have ended, and returns the age of the youngest that has not.
    fn prune(&self, node: &NodeName) -> Option<Duration> {
        let mut nodes = self.0.lock();
        let tasks = &mut nodes.get_mut(node)?.tasks;
        tasks.retain(|task| task.state.lock().end.is_none());
        let youngest = tasks.iter().map(|task| task.age()).min();
        if youngest.is_none() {
            nodes.remove(node);
        }
        youngest
    }
}

async fn check(client: &Client, node: &NodeName, tasks: &[Arc<Task>]) -> Result<(), Error> {
    let oldest = tasks.iter().map(|task| task.upid.started).min().unwrap_or_default();
    let listed = client.tasks(node, TaskFilter::Since(oldest)).await?;
    for task in tasks {
        let outcome =
            match listed.iter().find(|entry| entry.upid == task.upid).map(TaskEntry::outcome) {
                Some(outcome) => Ok(outcome),
                None => client.task_outcome(&task.upid).await,
            };
        if let Some(end) = outcome.transpose() {
            task.finish(end);
        }
    }
    Ok(())
}
