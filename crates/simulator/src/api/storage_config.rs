//! The datacenter's list of storages (`PVE::API2::Storage::Config`).

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route, storage::READ};
use crate::{
    StorageKind, StorageProfile,
    error::{Result, die},
    model::property::split_list,
    schema::{
        Kind::{Bool, Format, OneOf, Required, Text},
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
        Route::new(Method::GET, "/storage", list).takes(&[("type", Text)]),
        Route::new(Method::GET, "/storage/{storage}", read)
            .needs(|call| call.require_on_storage(call.text("storage"), &["Datastore.Allocate"])),
        Route::new(Method::PUT, "/storage/{storage}", update).needs(may_manage).takes(&[
            ("content", Text),
            ("disable", Bool),
            ("nodes", Text),
        ]),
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

async fn list(call: Call) -> Result {
    let mut all = call.state().storages.definitions.clone();
    all.retain(|storage| {
        call.require_on_storage(&storage.name, READ).is_ok()
            && call.get("type").is_none_or(|kind| kind == storage.kind.plugin())
    });
    Ok(all.iter().map(config).collect())
}

async fn read(call: Call) -> Result {
    Ok(config(&call.state().storages.definition(call.text("storage"))?))
}

fn config(storage: &StorageProfile) -> Value {
    let mut config =
        json!({"storage": storage.name, "type": storage.kind.plugin(), "content": storage.content});
    if storage.kind.holds_files() {
        config["path"] = json!(storage.path);
    }
    if !storage.nodes.is_empty() {
        config["nodes"] = json!(storage.nodes.join(","));
    }
    let flags = [
        ("shared", storage.is_shared()),
        ("sparse", storage.sparse),
        ("disable", storage.disabled),
    ];
    for (flag, _) in flags.into_iter().filter(|(_, is_set)| *is_set) {
        config[flag] = json!(1);
    }
    config
}

async fn update(call: Call) -> Result {
    let storages = &mut call.state().storages;
    let mut storage = storages.definition(call.text("storage"))?;
    if let Some(content) = call.get("content") {
        let content: Vec<_> = split_list(content).collect();
        let needs_files = content.iter().find(|content| !["images", "rootdir"].contains(content));
        if let Some(content) = needs_files.filter(|_| !storage.kind.holds_files()) {
            die!("update storage failed: storage does not support content type '{content}'");
        }
        storage.content = content.join(",");
    }
    if call.get("disable").is_some() {
        storage.disabled = call.flag("disable");
    }
    if let Some(nodes) = call.get("nodes") {
        storage.nodes = split_list(nodes).map(String::from).collect();
    }
    for definition in storages.definitions.iter_mut().filter(|it| it.name == storage.name) {
        *definition = storage.clone();
    }
    Ok(json!({"storage": storage.name, "type": storage.kind.plugin()}))
}

/// Removes a storage, empty or not. Its files stay, and the rights on it go.
async fn remove(call: Call) -> Result {
    let (name, mut state) = (call.text("storage"), call.state());
    (state.check_quorum().and(state.storages.definition(name)))
        .map_err(|error| error.prefixed("delete storage failed:"))?;
    state.storages.definitions.retain(|storage| storage.name != name);
    state.access.clear_path(&format!("/storage/{name}"));
    Ok(Value::Null)
}
