//! What CAPPX's objects lack. They have our fields, but CAPPX verifies no certificate, and uses a
//! Secret of any namespace.

use std::collections::BTreeSet;

use base64::prelude::*;
use capve_api::keys;
use serde_json::{Value, json};

use super::snapshot::secret_of;
use crate::commands::{
    capmox::{Conversion, Converted},
    manifest::objects::{kind, name, namespace},
    trust::Trust,
};

pub fn convert(objects: &[Value], trust: &Trust) -> Conversion {
    let mut results = Vec::new();
    for old in objects {
        let mut object = old.clone();
        let tls = trust.tls(false);
        if kind(old) == "ProxmoxCluster" && !tls.is_null() {
            object["spec"]["serverRef"]["tls"] = tls;
        }
        if kind(old) == "Secret" {
            complete_secret(&mut object, objects, trust);
        }
        results.push(Converted { object, added: Vec::new() });
    }
    Conversion { results, findings: Vec::new() }
}

fn complete_secret(secret: &mut Value, objects: &[Value], trust: &Trust) {
    let own = (namespace(secret).to_owned(), name(secret).to_owned());
    let uses_it =
        |it: &&Value| kind(it) == "ProxmoxCluster" && secret_of(it).as_ref() == Some(&own);
    let mut users = BTreeSet::from_iter(objects.iter().filter(uses_it).map(namespace));
    if let Some(pem) = trust.ca.as_ref().filter(|_| !users.is_empty()) {
        secret["data"][keys::CA] = json!(BASE64_STANDARD.encode(pem));
    }
    users.remove(own.0.as_str());
    if !users.is_empty() {
        secret["metadata"]["annotations"][keys::ALLOWED_NAMESPACES] =
            json!(Vec::from_iter(users).join(","));
    }
}
