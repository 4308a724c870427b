//! `PVE::API2::HA::Rules`.

use http::Method;
use serde_json::Value;

use super::{COMMENT, Call, ID, NODES, Route, may_read, may_write, section};
use crate::{
    error::{ApiError, Result, die},
    model::ha::{Section, items},
    schema::Kind::{self, Bool, OneOf, Pattern, Required, Text},
};

const TYPE: Kind = Required(&OneOf(&["node-affinity", "resource-affinity"]));
const RESOURCES: Kind = Pattern(r"vm:\d+(,vm:\d+)*");

pub fn routes() -> Vec<Route> {
    let routes = [
        Route::new(Method::GET, "/cluster/ha/rules", list).needs(may_read),
        Route::new(Method::POST, "/cluster/ha/rules", create).needs(may_write).takes(&[
            ("rule", Required(&ID)),
            ("type", TYPE),
            ("resources", Required(&RESOURCES)),
            ("nodes", NODES),
            ("strict", Bool),
            ("disable", Bool),
            ("affinity", OneOf(&["positive", "negative"])),
            ("comment", COMMENT),
        ]),
        Route::new(Method::PUT, "/cluster/ha/rules/{rule}", update).needs(may_write).takes(&[
            ("type", TYPE),
            ("resources", RESOURCES),
            ("nodes", NODES),
            ("strict", Bool),
            ("disable", Bool),
            ("digest", Text),
        ]),
        Route::new(Method::DELETE, "/cluster/ha/rules/{rule}", delete).needs(may_write),
    ];
    routes.map(Route::since_9).into()
}

async fn list(call: Call) -> Result {
    Ok(call.state().ha.rules.list("rule"))
}

/// Stores what `edit` makes of the rule, if that is feasible.
fn store(call: &Call, edit: impl FnOnce(Option<Section>) -> Result<Section>) -> Result {
    let (id, mut state) = (call.text("rule"), call.state());
    state.check_quorum()?;
    state.ha.rules.check_digest(call.get("digest"))?;
    let mut ha = state.ha.clone();
    let rule = edit(ha.rules.0.remove(id))?;
    let unmanaged = Vec::from_iter(
        items(&rule, "resources").into_iter().filter(|sid| !ha.resources.0.contains_key(sid)),
    );
    if !unmanaged.is_empty() {
        die!("cannot use unmanaged resource(s) {}.", unmanaged.join(", "));
    }
    let unknown =
        Vec::from_iter(items(&rule, "nodes").into_iter().filter(|node| state.node(node).is_err()));
    if !unknown.is_empty() {
        die!("cannot use non-existent node(s) {}.", unknown.join(", "));
    }
    ha.rules.0.insert(id.to_owned(), rule);
    if let Some(conflict) = ha.conflict(id) {
        die!("400 Rule '{id}' is invalid.\nresources: {conflict}");
    }
    state.ha = ha;
    Ok(Value::Null)
}

async fn create(call: Call) -> Result {
    let needed = if call.text("type") == "node-affinity" { "nodes" } else { "affinity" };
    if call.get(needed).is_none() {
        return Err(ApiError::parameter(needed, crate::schema::MISSING));
    }
    let orders = Vec::from_iter(
        call.state().ha.rules.0.values().filter_map(|it| it.get("order")?.parse::<u32>().ok()),
    );
    let order = ("order".to_owned(), (orders.into_iter().max().unwrap_or(0) + 1).to_string());
    let stored = store(&call, |earlier| match earlier {
        Some(_) => die!("HA rule '{}' already defined", call.text("rule")),
        None => Ok(section(&call, "rule").into_iter().chain([order]).collect()),
    });
    stored.map_err(|error| error.prefixed("create ha rule failed:"))
}

async fn update(call: Call) -> Result {
    let stored = store(&call, |earlier| match earlier {
        Some(rule) => Ok(rule.into_iter().chain(section(&call, "rule")).collect()),
        None => die!("HA rule '{}' does not exist", call.text("rule")),
    });
    stored.map_err(|error| error.prefixed("update HA rules failed:"))
}

async fn delete(call: Call) -> Result {
    let mut state = call.state();
    state.check_quorum()?;
    state.ha.rules.0.remove(call.text("rule"));
    Ok(Value::Null)
}
