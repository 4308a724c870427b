//! Remembers which VMs `clusterctl move` has taken away or brought. A move writes nothing to
//! Proxmox, so their owner lines still name the installation that they came from.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, api::Patch};
use serde_json::json;
use uuid::Uuid;

use crate::Context;

const OUT: &str = "out";
const IN: &str = "in";

/// Whether each VM that has moved is this installation's now. A ConfigMap stores this type.
pub type Moves = BTreeMap<Uuid, bool>;

fn place(context: &Context) -> (Api<ConfigMap>, String) {
    (
        Api::default_namespaced(context.client.clone()),
        format!("capve-moves{}", context.scope.suffix()),
    )
}

pub async fn read(context: &Context) -> kube::Result<Moves> {
    let (api, name) = place(context);
    let data = api.get_opt(&name).await?.and_then(|map| map.data).unwrap_or_default();
    Ok(data.iter().filter_map(|(uuid, way)| Some((uuid.parse().ok()?, way == IN))).collect())
}

pub async fn add(context: &Context, moves: &Moves) -> kube::Result<()> {
    let (api, name) = place(context);
    let entry = |(uuid, is_ours): (&Uuid, &bool)| {
        (uuid.to_string(), if *is_ours { IN } else { OUT }.to_owned())
    };
    let mut map = ConfigMap { data: Some(moves.iter().map(entry).collect()), ..Default::default() };
    match api.patch(&name, &Default::default(), &Patch::Merge(json!({"data": map.data}))).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            map.metadata.name = Some(name);
            api.create(&Default::default(), &map).await.map(drop)
        }
        patched => patched.map(drop),
    }
}
