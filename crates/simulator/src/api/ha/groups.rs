//! `PVE::API2::HA::Groups`. That a group's nodes exist is not checked.

use http::Method;
use serde_json::Value;

use super::{COMMENT, Call, ID, NODES, Route, may_read, may_write, section};
use crate::{
    error::{Result, die},
    model::ha::Ha,
    schema::Kind::{Bool, Required, Text},
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/cluster/ha/groups", list).needs(may_read),
        Route::new(Method::POST, "/cluster/ha/groups", create).needs(may_write).takes(&[
            ("group", Required(&ID)),
            ("nodes", Required(&NODES)),
            ("restricted", Bool),
            ("nofailback", Bool),
            ("comment", COMMENT),
        ]),
        Route::new(Method::PUT, "/cluster/ha/groups/{group}", update).needs(may_write).takes(&[
            ("nodes", NODES),
            ("restricted", Bool),
            ("nofailback", Bool),
            ("digest", Text),
        ]),
        Route::new(Method::DELETE, "/cluster/ha/groups/{group}", delete).needs(may_write),
    ]
}

fn check_release(call: &Call, verb: &str) -> Result<()> {
    if !call.is_v8() {
        die!("cannot {verb}: ha groups have been migrated to rules");
    }
    Ok(())
}

fn change(call: &Call, verb: &str, work: impl FnOnce(&mut Ha, &str) -> Result<()>) -> Result {
    check_release(call, &format!("{verb} group"))?;
    let mut state = call.state();
    state.check_quorum()?;
    let result = work(&mut state.ha, call.text("group"));
    result
        .map(|()| Value::Null)
        .map_err(|error| error.prefixed(&format!("{verb} ha group failed:")))
}

async fn list(call: Call) -> Result {
    check_release(&call, "index groups")?;
    Ok(call.state().ha.groups.list("group"))
}

async fn create(call: Call) -> Result {
    change(&call, "create", |ha, id| {
        if ha.groups.0.contains_key(id) {
            die!("ha group ID '{id}' already defined");
        }
        let mut group = section(&call, "group");
        group.insert("type".into(), "group".into());
        ha.groups.0.insert(id.to_owned(), group);
        Ok(())
    })
}

async fn update(call: Call) -> Result {
    change(&call, "update", |ha, id| {
        ha.groups.check_digest(call.get("digest"))?;
        let Some(group) = ha.groups.0.get_mut(id) else { die!("no such ha group '{id}'") };
        group.extend(section(&call, "group"));
        Ok(())
    })
}

async fn delete(call: Call) -> Result {
    change(&call, "delete", |ha, id| {
        let mut users = ha.resources.0.iter();
        if let Some((sid, _)) = users.find(|(_, it)| it.get("group").is_some_and(|own| own == id)) {
            die!("ha group is used by service '{sid}'");
        }
        ha.groups.0.remove(id);
        Ok(())
    })
}
