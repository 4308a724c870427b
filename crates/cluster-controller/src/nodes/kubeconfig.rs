//! Makes a client of a workload cluster's kubeconfig Secret.

use std::time::Duration;

use capve_api::conditions::Reason;
use capve_controller::Context;
use capve_diagnosis::ConditionDetail;
use capve_runtime::kubernetes;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Map, Value, json};

/// The kubeconfig keys that are kept. Others could let the Secret's author make the manager run a
/// command, or send one of its own files.
const CLUSTER_KEYS: [&str; 4] =
    ["server", "certificate-authority-data", "tls-server-name", "insecure-skip-tls-verify"];
const USER_KEYS: [&str; 3] = ["client-certificate-data", "client-key-data", "token"];

/// A client of the workload cluster, or `None` if its kubeconfig Secret does not exist yet.
pub async fn client(
    context: &Context,
    namespace: &str,
    cluster: &str,
) -> Result<Option<Client>, ConditionDetail> {
    let name = format!("{cluster}-kubeconfig");
    let secrets = Api::<Secret>::namespaced(context.client.clone(), namespace);
    let Some(secret) = secrets.get_opt(&name).await? else { return Ok(None) };
    let build = async {
        let kubeconfig = self_contained(&secret.data?.remove("value")?.0)?;
        let options = KubeConfigOptions::default();
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await.ok()?;
        config.proxy_url = None;
        config.connect_timeout = Some(Duration::from_secs(10));
        kubernetes::client(config).ok()
    };
    // A parser's own error might quote the key.
    build.await.map(Some).ok_or_else(|| {
        let message = format!(
            "the key `value` of Secret {name} is not a kubeconfig that holds its own certificate or token; correct it, or set nodeMetadata.enabled to false"
        );
        ConditionDetail::new(Reason::InvalidKubeconfig, message)
    })
}

/// The kubeconfig's current context, without any key that refers to something outside the file.
fn self_contained(yaml: &[u8]) -> Option<Kubeconfig> {
    let file: Value = serde_saphyr::from_slice(yaml).ok()?;
    let entry = |kind: &str, name: &Value| {
        let list = file.get(format!("{kind}s"))?.as_array()?;
        list.iter().find(|entry| entry.get("name") == Some(name))?.get(kind)?.as_object()
    };
    let context = entry("context", file.get("current-context")?)?;
    let kept = |kind, keys: &[&str]| {
        let all = entry(kind, context.get(kind)?)?.clone();
        let kept = Map::from_iter(all.into_iter().filter(|(key, _)| keys.contains(&&**key)));
        (!kept.is_empty()).then_some(kept)
    };
    let kubeconfig = json!({
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": kept("cluster", &CLUSTER_KEYS)?}],
        "users": [{"name": "it", "user": kept("user", &USER_KEYS)?}],
    });
    serde_json::from_value(kubeconfig).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(user: Value) -> Option<Kubeconfig> {
        let cluster = json!({"server": "https://a.invalid", "certificate-authority": "/a", "proxy-url": "http://a.invalid"});
        let file = json!({
            "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
            "clusters": [{"name": "k", "cluster": cluster}], "users": [{"name": "u", "user": user}],
        });
        self_contained(file.to_string().as_bytes())
    }

    #[test]
    fn no_kubeconfig_runs_a_command_or_reads_a_file() {
        let mut user = json!({"exec": {"command": "/a"}, "tokenFile": "/a", "client-key": "/a"});
        assert!(read(user.clone()).is_none());
        user["token"] = json!("t");
        let kept = json!(read(user).unwrap());
        assert_eq!(kept["users"][0]["user"], json!({"token": "t"}));
        assert_eq!(kept["clusters"][0]["cluster"], json!({"server": "https://a.invalid"}));
    }
}
