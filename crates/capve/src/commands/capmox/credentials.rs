//! Converts credentials. A cluster's own Secret gets a counterpart beside it, and those of CAPMOX's
//! manager become a ProxmoxClusterIdentity.

use std::collections::BTreeSet;

use base64::prelude::*;
use capve_api::keys;
use serde_json::{Value, json};

use super::{
    API_VERSION,
    fields::{Fields, pruned, text},
    lookup::{Objects, is_capmox},
};
use crate::commands::{
    manifest::objects::{kind, name, namespace},
    trust::Trust,
};

/// The Secret that CAPMOX's manager has its own credentials in.
pub const MANAGER_SECRET: &str = "capmox-manager-credentials";
/// The finalizer that CAPMOX puts on a cluster's Secret.
pub const FINALIZER: &str = "proxmoxcluster.infrastructure.cluster.x-k8s.io/secret";
/// The name of the identity for the manager's credentials, and of its Secret.
const IDENTITY: &str = "capmox";
pub const CAPVE_NAMESPACE: &str = "capve-system";

pub struct Credentials<'a> {
    pub objects: Objects<'a>,
    pub trust: &'a Trust,
    /// The endpoint for a Secret that is not among the objects.
    pub endpoint: Option<&'a str>,
}

/// What one of CAPMOX's Secrets holds.
struct Login {
    url: String,
    token: String,
    secret: String,
    root_ca: Option<String>,
    was_verified: bool,
}

impl Login {
    fn read(secret: &Value) -> Option<Self> {
        let value = |key: &str| {
            let decoded = || {
                String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()?).ok()
            };
            let value = secret["stringData"].get(key).map(text).or_else(decoded)?;
            // SOPS leaves the keys readable, and not the values.
            (secret["sops"].is_null() && !value.trim().is_empty()).then(|| value.trim().to_owned())
        };
        let required = |key: &str| value(key).or(value(&format!("PROXMOX_{}", key.to_uppercase())));
        let is_true =
            |flag: String| ["1", "on", "true", "yes", "y"].contains(&&*flag.to_lowercase());
        Some(Self {
            url: required("url")?,
            token: required("token")?,
            secret: required("secret")?,
            root_ca: value("root_ca"),
            was_verified: !value("insecure").is_none_or(is_true),
        })
    }
}

fn counterpart(secret_name: &str) -> String {
    format!("{secret_name}-capve")
}

/// `metadata`, with the labels and annotations that a manifest gives `secret`. Those of a live one may
/// tell some tool that the Secret is its own to delete.
fn with_own_marks(secret: &Value, metadata: Value) -> Value {
    let own = &secret["metadata"];
    if !own["uid"].is_null() {
        return metadata;
    }
    let mut all = json!({"labels": own["labels"], "annotations": own["annotations"]});
    json_patch::merge(&mut all, &pruned(metadata));
    all
}

impl Credentials<'_> {
    /// The `serverRef` or `identityRef` for the cluster in `own_namespace` that has these `fields`.
    pub fn site(&self, fields: &mut Fields, own_namespace: &str) -> Value {
        let [name, other] =
            ["name", "namespace"].map(|it| fields.take(&format!("credentialsRef/{it}")));
        let Some(name) = name.as_str() else {
            let identity = format!("the ProxmoxClusterIdentity {IDENTITY}");
            fields.note("credentialsRef", format_args!("with none, it gets {identity}, which `capve migrate` makes from CAPMOX's own credentials"));
            return json!({"identityRef": {"name": IDENTITY}});
        };
        let found = self.objects.find("Secret", other.as_str().unwrap_or(own_namespace), name);
        let login = found.and_then(Login::read);
        let new_name = counterpart(name);
        match (&login, self.endpoint) {
            (Some(_), _) => {}
            (None, Some(_)) => fields.note("credentialsRef", format_args!(
                "Secret {name} was not found; `capve migrate` makes {new_name} from it, with the keys {} and {}",
                keys::TOKEN_ID, keys::TOKEN_SECRET
            )),
            (None, None) => fields.obstacle("credentialsRef", format_args!(
                "no Secret {name} with a url, token and secret was found; add it, or give `capve convert` an --endpoint"
            )),
        }
        let was_verified = login.as_ref().is_some_and(|login| login.was_verified);
        if !was_verified && !self.trust.is_given() {
            fields.note("credentialsRef", "CAPMOX did not verify Proxmox's certificate, and CAPVE does; unless a public CA has signed it, pass --ca-file or --fingerprint");
        }
        let endpoint = login.as_ref().map(|login| &*login.url).or(self.endpoint);
        json!({"serverRef": {
            "endpoint": endpoint.unwrap_or("https://pve.example:8006"),
            "secretRef": {"name": new_name, "namespace": other},
            "tls": self.trust.tls(was_verified),
        }})
    }

    /// The objects that take the place of `secret`. There are none if CAPMOX does not use it.
    pub fn convert(&self, secret: &Value) -> Vec<Value> {
        let Some(login) = Login::read(secret) else { return Vec::new() };
        let mut made = Vec::new();
        let quoted = json!(name(secret)).to_string();
        let names_it = |other: &Value| {
            let spec = other["spec"].to_string();
            spec.contains("credentialsRef") && spec.contains(&quoted)
        };
        if self.objects.0.iter().any(names_it) {
            let refers_here = |cluster: &Value| {
                let reference = &cluster["spec"]["credentialsRef"];
                reference["name"] == name(secret) && reference["namespace"] == namespace(secret)
            };
            let mut others = self.namespaces_of(refers_here);
            others.retain(|other| *other != namespace(secret));
            let allowed = (!others.is_empty()).then(|| others.join(","));
            // A Secret in another namespace cannot have a cluster for its owner.
            let owners = Some(&secret["metadata"]["ownerReferences"]).filter(|_| others.is_empty());
            let metadata = json!({
                "name": counterpart(name(secret)), "namespace": secret["metadata"]["namespace"],
                "annotations": {keys::ALLOWED_NAMESPACES: allowed}, "ownerReferences": owners,
            });
            made.push(self.secret(with_own_marks(secret, metadata), &login));
        }
        let users = self.namespaces_of(|cluster| cluster["spec"]["credentialsRef"].is_null());
        if name(secret) == MANAGER_SECRET && !users.is_empty() {
            made.push(self.secret(json!({"name": IDENTITY, "namespace": CAPVE_NAMESPACE}), &login));
            let server = json!({"endpoint": login.url, "secretRef": {"name": IDENTITY}, "tls": self.trust.tls(false)});
            made.push(pruned(json!({
                "apiVersion": API_VERSION, "kind": "ProxmoxClusterIdentity", "metadata": {"name": IDENTITY},
                "spec": {"serverRef": server, "allowedNamespaces": {"list": users}, "bounds": {"allowAdoption": true}},
            })));
        }
        made
    }

    /// The namespaces of the ProxmoxClusters that pass `test`.
    fn namespaces_of(&self, test: impl Fn(&Value) -> bool) -> Vec<&str> {
        let clusters =
            self.objects.0.iter().filter(|it| kind(it) == "ProxmoxCluster" && is_capmox(it));
        let namespaces = clusters
            .filter(|it| test(it))
            .map(|it| it["metadata"]["namespace"].as_str().unwrap_or("default"));
        Vec::from_iter(BTreeSet::from_iter(namespaces))
    }

    fn secret(&self, metadata: Value, login: &Login) -> Value {
        let authorities =
            Vec::from_iter(login.root_ca.iter().chain(&self.trust.ca).map(|pem| pem.trim()));
        let ca = (!authorities.is_empty()).then(|| authorities.join("\n") + "\n");
        pruned(json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": metadata,
            "stringData": {keys::TOKEN_ID: login.token, keys::TOKEN_SECRET: login.secret, keys::CA: ca},
        }))
    }
}
