//! High availability (`PVE::API2::HA`). 8.4 has groups, and 9 has rules in their place.

mod groups;
pub mod manager;
pub mod migration;
mod resources;
mod rules;

use super::{Call, Route};
use crate::{error::Result, model::ha::Section, schema::Kind};

const ID: Kind = Kind::Format(r"(?i)[a-z][a-z0-9_-]+", "invalid configuration ID");
const NODES: Kind = Kind::Pattern(r"[a-zA-Z0-9-]+(:\d+)?(,[a-zA-Z0-9-]+(:\d+)?)*");
const COMMENT: Kind = Kind::MaxLength(4096);

pub fn routes() -> Vec<Route> {
    [groups::routes, resources::routes, rules::routes]
        .into_iter()
        .flat_map(|routes| routes())
        .collect()
}

fn may_read(call: &Call) -> Result<()> {
    call.require("/", &["Sys.Audit"])
}

fn may_write(call: &Call) -> Result<()> {
    call.require("/", &["Sys.Console"])
}

/// What a call would store in the section that its parameter `id` names.
fn section(call: &Call, id: &str) -> Section {
    let mut section = call.values.clone();
    section.retain(|key, _| key != id && key != "digest");
    section
}
