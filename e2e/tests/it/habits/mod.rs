//! What users and administrators really do to objects and VMs, none of which may lose anything.
//! The real controllers run on a paused clock.

mod replace;

use std::time::Duration;

use serde_json::{Value, json};

use crate::{faults::scene::Scene, support::api_server::ApiServer};

const MINUTE: Duration = Duration::from_secs(60);

/// Runs `kubectl replace` with the object's manifest, into whose spec `changes` are merged.
fn replace(server: &ApiServer, name: &str, changes: Value) {
    let mut manifest = server.get(name);
    json_patch::merge(
        &mut manifest,
        &json!({"metadata": {"annotations": null, "finalizers": null}, "spec": changes}),
    );
    server.replace(name, manifest);
}

/// A cluster with a machine that has joined.
async fn joined(mut scene: Scene) -> Scene {
    scene.machine_spec["options"] = json!({});
    scene.add_cluster().await;
    scene.add_machine();
    scene.bring_up().await;
    scene
}
