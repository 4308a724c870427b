//! The tasks that run on a site for us.

mod task;
mod watcher;

pub use self::{
    task::{Task, TaskEnd},
    watcher::TaskWatcher,
};
