//! The one change to a generated cluster that modelled guests need.
//!
//! Modelled guests run no etcd, and Cluster API grows a control plane only once it has spoken to
//! each member. Told that etcd is external, it does not try.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{pki::Pair, shell::documents};

/// Patches each KubeadmControlPlane, or template of one, in `manifest`, and adds the Secrets that then have to exist.
pub fn patch(manifest: &str) -> Result<String> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(manifest)?;
    let mut secrets = Vec::new();
    for object in &mut objects {
        let is_template = object["kind"] == "KubeadmControlPlaneTemplate";
        if is_template || object["kind"] == "KubeadmControlPlane" {
            let control_plane = if is_template { &mut object["spec"]["template"] } else { object };
            control_plane["spec"]["kubeadmConfigSpec"]["clusterConfiguration"]["etcd"]["external"] = json!({
                "endpoints": ["https://127.0.0.1:2379"],
                "caFile": "/etc/kubernetes/pki/etcd/ca.crt",
                "certFile": "/etc/kubernetes/pki/apiserver-etcd-client.crt",
                "keyFile": "/etc/kubernetes/pki/apiserver-etcd-client.key",
            });
        } else if object["kind"] == "Cluster" {
            let ca = Pair::authority("etcd")?;
            let client = ca.administrator()?;
            secrets.push(secret(object, "etcd", json!({"tls.crt": ca.certificate})));
            secrets.push(secret(
                object,
                "apiserver-etcd-client",
                json!({"tls.crt": client.certificate, "tls.key": client.key}),
            ));
        }
    }
    Ok(documents(&[secrets, objects].concat()))
}

fn secret(cluster: &Value, purpose: &str, data: Value) -> Value {
    let (name, namespace) = (
        cluster["metadata"]["name"].as_str().unwrap_or_default(),
        &cluster["metadata"]["namespace"],
    );
    let labels = json!({"cluster.x-k8s.io/cluster-name": name});
    json!({
        "apiVersion": "v1", "kind": "Secret", "stringData": data,
        "metadata": {"name": format!("{name}-{purpose}"), "namespace": namespace, "labels": labels},
    })
}
