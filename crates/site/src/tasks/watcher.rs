//! Waits for tasks, with one list call for each node that has any, or one for all if several have.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_metrics::Metrics;
use capve_proxmox::{Client, Error, NodeName, TaskEntry, TaskFilter, TaskOutcome, Upid};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::Task;
use crate::{cached::Cached, limits::Permit};

const FASTEST_POLL: Duration = Duration::from_millis(100);
/// The kinds of task that hardly anyone waits for, and the shortest pause while there are no others.
const REMOVALS: [&str; 3] = ["qmshutdown", "qmdestroy", "imgdel"];
const FASTEST_REMOVAL_POLL: Duration = Duration::from_millis(250);
/// The pause between polls in a burst that has lasted a while, where a moment's delay matters less
/// than the calls.
const BURST_POLL: Duration = Duration::from_secs(1);
/// How long a burst lasts before the pause grows quickly towards `BURST_POLL`.
const SHORT_BURST: Duration = Duration::from_secs(10);
/// The cluster's list has only what nodes have broadcast, so an older task's own node is asked.
const CLUSTER_LIST_MAX_TASK_AGE: Duration = Duration::from_secs(10);
/// How long a new task may take to show in that list.
const BROADCAST: Duration = Duration::from_secs(1);
const SLOWEST_POLL: Duration = Duration::from_secs(3);
/// With no more tasks than these, a poll serves one VM, and so must be worth it.
const FEW_TASKS: usize = 2;
/// How long a task's node may fail to answer before those who wait are told.
const NODE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct TaskWatcher {
    client: Client,
    busy: Arc<Mutex<Busy>>,
    recent: Arc<Cached<Arc<Recent>>>,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct Busy {
    /// A node has an entry exactly while its poll runs.
    nodes: HashMap<NodeName, BusyNode>,
    /// Since when some node has had one.
    since: Option<Instant>,
}

#[derive(Default)]
struct BusyNode {
    tasks: Vec<Arc<Task>>,
    arrival: Arc<Notify>,
}

/// The latest few tasks of every node.
pub struct Recent {
    asked: Instant,
    pub outcomes: HashMap<Upid, Option<TaskOutcome>>,
}

impl TaskWatcher {
    pub(crate) fn new(client: Client, metrics: Arc<Metrics>) -> Self {
        Self { client, busy: Arc::default(), recent: Arc::default(), metrics }
    }

    pub fn watch(&self, upid: Upid, permit: Option<Permit>) -> Arc<Task> {
        let node = upid.node.clone();
        let task = Arc::new(Task::new(upid, permit, self.metrics.clone()));
        let mut all = self.busy.lock();
        if all.nodes.is_empty() {
            all.since = Some(Instant::now());
        }
        let busy = all.nodes.entry(node.clone()).or_default();
        if busy.tasks.is_empty() {
            tokio::spawn(self.clone().poll(node, busy.arrival.clone()));
        } else {
            busy.arrival.notify_one();
        }
        busy.tasks.push(task.clone());
        task
    }

    pub async fn recent(&self, max_age: Duration) -> Result<Arc<Recent>, Error> {
        let fetch = async {
            let asked = Instant::now();
            let listed = self.client.recent_tasks().await?;
            let outcomes = listed.iter().map(|task| (task.upid.clone(), task.outcome()));
            Ok(Recent { asked, outcomes: outcomes.collect() }.into())
        };
        self.recent.get(max_age, fetch).await
    }

    async fn poll(self, node: NodeName, arrival: Arc<Notify>) {
        let mut failing_since = None;
        let mut asked = Instant::now();
        loop {
            let pause = self.pause();
            sleep(pause).await;
            while let Some(rest) = self.rest_until(&node, asked) {
                if timeout_at(rest, arrival.notified()).await.is_err() {
                    break;
                }
            }
            let (tasks, has_other_busy_nodes) = {
                let nodes = &self.busy.lock().nodes;
                (
                    nodes.get(&node).map(|busy| busy.tasks.clone()).unwrap_or_default(),
                    nodes.len() > 1,
                )
            };
            let is_fresh = tasks.iter().any(|task| task.age() < CLUSTER_LIST_MAX_TASK_AGE);
            let is_due = tasks.iter().any(|task| task.age() >= CLUSTER_LIST_MAX_TASK_AGE)
                && asked.elapsed() >= SLOWEST_POLL;
            if !(has_other_busy_nodes
                && is_fresh
                && !is_due
                && self.check_cluster_list(&tasks, pause).await)
            {
                asked = Instant::now();
                match check(&self.client, &node, &tasks).await {
                    Ok(()) => failing_since = None,
                    Err(error) if failing_since.get_or_insert(asked).elapsed() > NODE_TIMEOUT => {
                        let lost = tasks.iter().filter(|task| task.is_running());
                        lost.for_each(|task| task.finish(Err(error.clone())))
                    }
                    Err(_) => {}
                }
            }
            let Some(youngest) = self.prune(&node) else { return };
            // The longer a task has run, the less a moment's delay matters.
            let longer = (youngest / 10).min(SLOWEST_POLL).saturating_sub(pause);
            let _ = timeout(longer, arrival.notified()).await;
        }
    }

    fn pause(&self) -> Duration {
        let busy = self.busy.lock();
        let busy_for = busy.since.map(|since| since.elapsed()).unwrap_or_default();
        let mut tasks = busy.nodes.values().flat_map(|node| &node.tasks);
        let only_removes = tasks.all(|task| REMOVALS.contains(&task.upid.kind.as_str()));
        let fastest = if only_removes { FASTEST_REMOVAL_POLL } else { FASTEST_POLL };
        let in_long_burst = busy_for.saturating_sub(SHORT_BURST) / 5;
        (busy_for / 50 + in_long_burst).clamp(fastest, BURST_POLL)
    }

    /// When a node that was last `asked` then is next worth asking, if the site has few tasks.
    fn rest_until(&self, node: &NodeName, asked: Instant) -> Option<Instant> {
        let nodes = &self.busy.lock().nodes;
        if nodes.values().map(|busy| busy.tasks.len()).sum::<usize>() > FEW_TASKS {
            return None;
        }
        let due = nodes.get(node)?.tasks.iter().map(|task| {
            let (first, later) = pauses_for(&task.upid.kind);
            (task.since + first).max(asked + later)
        });
        due.min()
    }

    /// Looks for `tasks` in the cluster's list. Returns whether that accounts for them all.
    async fn check_cluster_list(&self, tasks: &[Arc<Task>], max_age: Duration) -> bool {
        let Ok(recent) = self.recent(max_age).await else { return false };
        let mut has_all = true;
        for task in tasks {
            match recent.outcomes.get(&task.upid) {
                Some(Some(outcome)) => {
                    task.finish_with_cause(&self.client, Ok(outcome.clone())).await
                }
                Some(None) => {}
                None => has_all &= recent.asked < task.since + BROADCAST,
            }
        }
        has_all
    }

    /// Forgets the tasks that have ended, and returns the age of the youngest that has not.
    fn prune(&self, node: &NodeName) -> Option<Duration> {
        let nodes = &mut self.busy.lock().nodes;
        let tasks = &mut nodes.get_mut(node)?.tasks;
        tasks.retain(|task| task.is_running());
        let youngest = tasks.iter().map(|task| task.age()).min();
        if youngest.is_none() {
            nodes.remove(node);
        }
        youngest
    }
}

/// The pause before the first look at a task of `kind`, and between later ones. Someone waits for a
/// new VM, and hardly for a removal.
fn pauses_for(kind: &str) -> (Duration, Duration) {
    let (first, later) = match kind {
        "qmshutdown" => (3000, 1000),
        "qmdestroy" => (2000, 1000),
        "imgdel" => (1000, 1000),
        "qmstart" => (1500, 500),
        "qmclone" => (500, 500),
        "imgcopy" | "resize" => (500, 250),
        _ => (250, 250),
    };
    (Duration::from_millis(first), Duration::from_millis(later))
}

async fn check(client: &Client, node: &NodeName, tasks: &[Arc<Task>]) -> Result<(), Error> {
    let oldest = tasks.iter().map(|task| task.upid.started).min().unwrap_or_default();
    let listed = client.tasks(node, TaskFilter::Since(oldest)).await?;
    for task in tasks.iter().filter(|task| task.is_running()) {
        let outcome =
            match listed.iter().find(|entry| entry.upid == task.upid).map(TaskEntry::outcome) {
                Some(outcome) => Ok(outcome),
                None => client.task_outcome(&task.upid).await,
            };
        if let Some(end) = outcome.transpose() {
            task.finish_with_cause(client, end).await;
        }
        task.follow_log(client).await;
    }
    Ok(())
}
