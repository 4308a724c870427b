//! The datacenter's list of storages (`PVE::API2::Storage::Config`).

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route};
use crate::{
    StorageKind, StorageProfile,
    error::{Result, die},
    model::property::split_list,
    schema::{
        Kind::{Format, OneOf, Required, Text},
        STORAGE_ID,
    },
};

pub fn routes() -> Vec<Route> {
    let may_manage = |call: &Call| call.require("/storage", &["Datastore.Allocate"]);
    vec![
        Route::new(Method::POST, "/storage", create).needs(may_manage).takes(&[
            ("storage", Required(&STORAGE_ID)),
            ("type", Required(&OneOf(&["dir"]))),
            ("path", Required(&Format(r"/[-/a-zA-Z0-9_.@]+", "invalid storage path"))),
            ("content", Required(&Text)),
        ]),
        Route::new(Method::GET, "/storage/{storage}", read)
            .needs(|call| call.require_on_storage(call.text("storage"), &["Datastore.Allocate"])),
        Route::new(Method::PUT, "/storage/{storage}", set_content)
            .needs(may_manage)
            .takes(&[("content", Required(&Text))]),
        Route::new(Method::DELETE, "/storage/{storage}", remove).needs(may_manage),
    ]
}

async fn create(call: Call) -> Result {
    let (name, mut state) = (call.text("storage"), call.state());
    state.check_quorum().map_err(|error| error.prefixed("create storage failed:"))?;
    if state.storages.definition(name).is_ok() {
        die!("create storage failed: storage ID '{name}' already defined");
    }
    let storage = StorageProfile::new(name, StorageKind::Dir, call.text("content"), 100);
    let storage = StorageProfile { path: call.text("path").to_owned(), ..storage };
    call.simulator.make_folders(&storage).map_err(|why| format!("create storage failed: {why}"))?;
    state.storages.definitions.push(storage);
    Ok(json!({"storage": name, "type": "dir"}))
}

async fn read(call: Call) -> Result {
    let storage = call.state().storages.definition(call.text("storage"))?;
    let mut config =
        json!({"storage": storage.name, "type": storage.kind.plugin(), "content": storage.content});
    if storage.kind.holds_files() {
        config["path"] = json!(storage.path);
    }
    Ok(config)
}

async fn set_content(call: Call) -> Result {
    let storages = &mut call.state().storages;
    let storage = storages.definition(call.text("storage"))?;
    let content: Vec<_> = split_list(call.text("content")).collect();
    let needs_files = content.iter().find(|content| !["images", "rootdir"].contains(content));
    if let Some(content) = needs_files.filter(|_| !storage.kind.holds_files()) {
        die!("update storage failed: storage does not support content type '{content}'");
    }
    for definition in
        storages.definitions.iter_mut().filter(|definition| definition.name == storage.name)
    {
        definition.content = content.join(",");
    }
    Ok(json!({"storage": storage.name, "type": storage.kind.plugin()}))
}

/// Nothing checks whether it is empty. Its files stay, and the rights on it go.
async fn remove(call: Call) -> Result {
    let (name, mut state) = (call.text("storage"), call.state());
    (state.check_quorum().and(state.storages.definition(name)))
        .map_err(|error| error.prefixed("delete storage failed:"))?;
    state.storages.definitions.retain(|storage| storage.name != name);
    state.access.clear_path(&format!("/storage/{name}"));
    Ok(Value::Null)
}
