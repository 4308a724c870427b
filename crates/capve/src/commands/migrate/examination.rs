//! Checks a converted cluster against its Proxmox, as `capve check` would.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, Result, ensure};
use capve_preflight::{Check, Status, Topic};
use capve_proxmox::{Client, Error, Fingerprint, Https};
use capve_site::Site;
use serde_json::{Value, json};

use super::snapshot::{is_member, secret_of};
use crate::commands::{
    capmox::{credentials::CAPVE_NAMESPACE, lookup::Objects},
    examination::Examiner,
    findings::{Finding, Severity},
    manifest::{
        Manifest,
        objects::{kind, name, namespace},
    },
    target::Target,
};

const CLONED_FROM: &str = "cluster.x-k8s.io/cloned-from-name";

/// A certificate that nothing vouches for.
#[derive(Clone, PartialEq)]
pub struct Certificate {
    pub endpoint: String,
    pub fingerprint: Fingerprint,
}

pub enum Examined {
    Reached(Arc<Site>, Vec<Finding>),
    Untrusted(Certificate),
}

/// Examines `cluster`, which is among the converted `objects`.
pub async fn examine(
    examiner: &mut Examiner,
    cluster: &Value,
    objects: Objects<'_>,
) -> Result<Examined> {
    let manifest = Manifest::of_objects(manifest_of(cluster, objects)?)?;
    // Without this, the credentials would be taken from the environment.
    ensure!(
        manifest.parts.iter().all(|part| part.secret.is_some()),
        "its credentials were not found; give its ProxmoxCluster a Secret, or the old manager one of its own"
    );
    let targets = Target::of_manifest(&manifest)?;
    let (target, part) = targets.first().zip(manifest.parts.first()).context("it has no site")?;

    let connection = &target.first;
    let https = Arc::new(Https::new(connection.endpoint.clone(), &connection.trust)?);
    match (
        Client::new(https.clone(), connection.credentials.clone()).version().await,
        https.presented(),
    ) {
        (Err(Error::Untrusted(_)), Some(fingerprint)) => {
            return Ok(Examined::Untrusted(Certificate {
                endpoint: connection.endpoint.to_string(),
                fingerprint,
            }));
        }
        (answer, _) => answer.with_context(|| format!("cannot use {}", connection.endpoint))?,
    };
    let (site, examination) = examiner.examine(target, &part.needs).await?;
    Ok(Examined::Reached(site, examination.checks.iter().filter_map(finding).collect()))
}

fn finding(check: &Check) -> Option<Finding> {
    let severity = match (check.status, check.topic) {
        (Status::Ok, _) => return None,
        // The old provider could not make that machine either.
        (Status::Warning, _) | (_, Topic::Capacity | Topic::Image) => Severity::Note,
        (Status::Failed, _) => Severity::Obstacle,
    };
    let Check { topic, detail, fix, .. } = check;
    Some(Finding::new(
        severity,
        format_args!("{topic}: {detail}; {}", fix.as_deref().unwrap_or_default()),
    ))
}

/// The cluster's ProxmoxCluster and credentials, and one new machine from each template that it uses.
fn manifest_of(cluster: &Value, objects: Objects) -> Result<Vec<Value>> {
    let own = objects
        .proxmox_cluster_of(cluster)
        .context("its ProxmoxCluster is missing; restore that, or delete it")?;
    let mut manifest = vec![own.clone()];
    let mut secret = secret_of(own);
    if let Some(wanted) = own["spec"]["identityRef"]["name"].as_str()
        && let Some(identity) = objects.find("ProxmoxClusterIdentity", "", wanted)
    {
        manifest.push(identity.clone());
        secret = Some((CAPVE_NAMESPACE.to_owned(), wanted.to_owned()));
    }
    manifest.extend(
        secret.and_then(|(namespace, name)| objects.find("Secret", &namespace, &name)).cloned(),
    );

    let mut templates = BTreeSet::new();
    let mut version = &Value::Null;
    for member in objects.0.iter().filter(|object| is_member(object, cluster)) {
        match kind(member) {
            "ProxmoxMachine" => {
                templates.extend(member["metadata"]["annotations"][CLONED_FROM].as_str())
            }
            "MachineDeployment" => templates
                .extend(member["spec"]["template"]["spec"]["infrastructureRef"]["name"].as_str()),
            "Machine" => version = &member["spec"]["version"],
            _ => {}
        }
    }
    for template in templates
        .iter()
        .filter_map(|it| objects.find("ProxmoxMachineTemplate", namespace(cluster), it))
    {
        let machine = json!({"version": version, "infrastructureRef": {"kind": kind(template), "name": name(template)}});
        let owner = json!({"kind": "MachineDeployment", "metadata": {"name": name(template)}, "spec": {"template": {"spec": machine}}});
        manifest.extend([template.clone(), owner]);
    }
    for object in &mut manifest {
        json_patch::merge(object, &json!({"status": null}));
    }
    Ok(manifest)
}
