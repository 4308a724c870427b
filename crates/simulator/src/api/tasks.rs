//! Task lists and states (`PVE::API2::Tasks`).

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route};
use crate::{
    error::{ApiError, Result},
    model::{State, access::user_of, task::Task},
    schema::{
        COUNT,
        Kind::{OneOf, Text},
        VMID,
    },
};

/// The length to which finished tasks fill a node's part of the cluster's list (`active_workers`).
const RECENT_PER_NODE: usize = 25;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/cluster/tasks", recent),
        Route::new(Method::GET, "/nodes/{node}/tasks", list).takes(&[
            ("source", OneOf(&["archive", "active", "all"])),
            ("vmid", VMID),
            ("typefilter", Text),
            ("since", COUNT),
            ("start", COUNT),
            ("limit", COUNT),
        ]),
        Route::new(Method::GET, "/nodes/{node}/tasks/{upid}/status", status),
        Route::new(Method::GET, "/nodes/{node}/tasks/{upid}/log", log)
            .takes(&[("start", COUNT), ("limit", COUNT)]),
    ]
}

fn check_readable(state: &State, caller: &str, task: &Task) -> Result<()> {
    if task.caller == caller || user_of(&task.caller) == caller {
        return Ok(());
    }
    state.access.check(caller, &format!("/nodes/{}", task.node), &["Sys.Audit"])
}

fn row(task: &Task, while_running: Option<&str>) -> Value {
    let mut row = task.describe();
    match (&task.ended, while_running) {
        (Some((time, status)), _) => (row["endtime"], row["status"]) = (json!(time), json!(status)),
        (None, Some(status)) => row["status"] = json!(status),
        (None, None) => {}
    }
    row
}

async fn list(call: Call) -> Result {
    let state = call.state();
    let source = call.get("source").unwrap_or("archive");
    let matching = state.tasks.iter().rev().filter(|task| {
        task.node == call.node()
            && source != if task.ended.is_some() { "active" } else { "archive" }
            && call.get("vmid").is_none_or(|vmid| vmid == task.subject)
            && call.get("typefilter").is_none_or(|kind| kind == task.kind)
            && call.number("since").is_none_or(|since: i64| task.started >= since)
            && check_readable(&state, &call.caller, task).is_ok()
    });
    let page =
        matching.skip(call.number("start").unwrap_or(0)).take(call.number("limit").unwrap_or(50));
    Ok(page.map(|task| row(task, Some("RUNNING"))).collect())
}

/// The cluster's recent tasks. A token needs `Sys.Audit` to see even its own.
async fn recent(call: Call) -> Result {
    let sees_all = call.require("/", &["Sys.Audit"]).is_ok();
    let state = call.state();
    let recent = state.nodes.iter().flat_map(|node| {
        let tasks = state.tasks.iter().rev().filter(|task| task.node == node.profile.name);
        let (running, ended): (Vec<_>, Vec<_>) = tasks.partition(|task| task.ended.is_none());
        let room = RECENT_PER_NODE.saturating_sub(running.len());
        running.into_iter().chain(ended.into_iter().take(room))
    });
    let last_ended =
        state.tasks.iter().rev().find(|task| task.ended.is_some()).map(|task| task.upid());
    Ok(recent
        .filter(|task| sees_all || user_of(&task.caller) == call.caller)
        .map(|task| {
            let mut row = row(task, None);
            row.as_object_mut()
                .into_iter()
                .for_each(|row| row.retain(|key, _| key != "pid" && key != "pstart"));
            // It is text once it has been read back from the node's file of tasks.
            row["saved"] = match &task.ended {
                Some(_) if Some(task.upid()) == last_ended => json!(1),
                ended => json!(u8::from(ended.is_some()).to_string()),
            };
            row
        })
        .collect())
}

fn named<'a>(state: &'a State, call: &Call) -> Result<&'a Task> {
    let found = state
        .tasks
        .iter()
        .rfind(|task| task.node == call.node() && task.upid() == call.text("upid"));
    let task = found.ok_or_else(|| ApiError::parameter("upid", "no such task"))?;
    check_readable(state, &call.caller, task).map(|()| task)
}

async fn log(call: Call) -> Result {
    let mut lines = named(&call.state(), &call)?.log();
    if lines.is_empty() {
        lines.push("no content".to_owned());
    }
    let numbered = lines.iter().zip(1..).map(|(text, number)| json!({"n": number, "t": text}));
    Ok(numbered
        .skip(call.number("start").unwrap_or(0))
        .take(call.number("limit").unwrap_or(50))
        .collect())
}

async fn status(call: Call) -> Result {
    let state = call.state();
    let task = named(&state, &call)?;
    let mut fields = task.describe();
    match &task.ended {
        Some((_, exit)) => {
            (fields["status"], fields["exitstatus"]) = (json!("stopped"), json!(exit))
        }
        None => fields["status"] = json!("running"),
    }
    Ok(fields)
}
