//! Logins and permissions (`PVE::API2::AccessControl`).

use http::Method;
use serde_json::{Map, Value, json};

use super::{Call, Route};
use crate::{
    error::{ApiError, Result},
    model::access::ROOT,
    schema::Kind::{Required, Text},
};

const ALWAYS_LISTED: [&str; 8] =
    ["/", "/access", "/access/groups", "/nodes", "/pool", "/sdn", "/storage", "/vms"];

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/access/ticket", log_in).takes(&[
            ("username", Required(&Text)),
            ("password", Required(&Text)),
            ("realm", Text),
        ]),
        Route::new(Method::GET, "/access/permissions", permissions).takes(&[("path", Text)]),
    ]
}

async fn log_in(call: Call) -> Result {
    let realm = call.get("realm").map(|realm| format!("@{realm}")).unwrap_or_default();
    let (user, password) = (format!("{}{realm}", call.text("username")), call.text("password"));
    let access = &mut call.state().access;
    let renews = access.live_ticket(password).is_some_and(|ticket| ticket.user == user);
    if !(renews || (user == ROOT && password == access.root_password)) {
        return Err(ApiError::new(401, "authentication failure"));
    }
    let (ticket, csrf) = access.issue_ticket(&user);
    let mut reply =
        json!({"username": user, "ticket": ticket, "CSRFPreventionToken": csrf, "cap": {}});
    if call.simulator.profile.nodes.len() > 1 {
        reply["clustername"] = json!(call.simulator.profile.name);
    }
    Ok(reply)
}

async fn permissions(call: Call) -> Result {
    let access = &call.state().access;
    let paths: Vec<_> = match call.get("path") {
        Some(path) => vec![path.to_owned()],
        None => ALWAYS_LISTED.map(String::from).into_iter().chain(access.paths()).collect(),
    };
    let listed = paths.into_iter().filter_map(|path| {
        let held = access.privileges(&call.caller, &path).into_iter();
        let held: Map<_, _> =
            held.map(|(name, propagates)| (name.into(), u8::from(propagates).into())).collect();
        (!held.is_empty()).then_some((path, Value::Object(held)))
    });
    Ok(Value::Object(listed.collect()))
}
