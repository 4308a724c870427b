//! One step of a migration. Any step can be run again, wherever it was cut off.

use std::{collections::BTreeMap, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use kube::{
    Client,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{self, api, get};
use crate::commands::manifest::objects::{items, kind, name, namespace};

/// How long a step is tried. A webhook may be restarting, or a policy not yet be gone.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long it may take the other API servers of a cluster to learn what one has.
const PROPAGATION: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    /// Creates an object, or replaces the one of its name.
    Write(Value),
    /// Merges `patch` into an object, or into its status.
    Patch {
        target: Value,
        patch: Value,
        is_status: bool,
    },
    /// Replaces an object with another form of itself, and keeps its UID. If `generation` is given,
    /// the object must not have changed since that.
    Rewrite {
        object: Value,
        generation: Option<i64>,
        has_status: bool,
    },
    /// Has each object of a kind stored in the version that its CRD now stores.
    StoreAgain(Value),
    Delete(Value),
    /// Fails unless the objects of a kind are those with these UIDs and generations.
    CheckUnchanged {
        like: Value,
        generations: BTreeMap<String, i64>,
    },
    AwaitKinds {
        served: Vec<Value>,
        unserved: Vec<Value>,
    },
    /// Waits until a Deployment has no Pod that runs.
    AwaitStopped(Value),
    AwaitAvailable(Value),
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", api::message(.0))]
    Kubernetes(#[from] kube::Error),
    #[error("the saved plan is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("{0}")]
    NotYet(String),
    #[error("{0} has changed since the plan was made")]
    Changed(String),
}

fn title(object: &Value) -> String {
    match (namespace(object), name(object)) {
        (_, "") => format!("a {}", kind(object)),
        ("", name) => format!("{} {name}", kind(object)),
        (namespace, name) => format!("{} {namespace}/{name}", kind(object)),
    }
}

impl Step {
    pub fn patch(object: &Value, patch: Value) -> Self {
        Self::Patch { target: api::reference(object), patch, is_status: false }
    }

    pub fn delete(object: &Value) -> Self {
        Self::Delete(api::reference(object))
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Write(object) => format!("write {}", title(object)),
            Self::Patch { target, .. } => format!("patch {}", title(target)),
            Self::Rewrite { object, .. } => format!("rewrite {}", title(object)),
            Self::StoreAgain(like) => format!("store each {} again", kind(like)),
            Self::Delete(target) => format!("delete {}", title(target)),
            Self::CheckUnchanged { like, .. } => {
                format!("check that no {} has changed", kind(like))
            }
            Self::AwaitKinds { .. } => "wait for the CRDs".to_owned(),
            Self::AwaitStopped(deployment) => format!("wait for {} to stop", title(deployment)),
            Self::AwaitAvailable(deployment) => format!("wait for {}", title(deployment)),
        }
    }

    /// Carries the step out. A manager has `wait` to come up, and is not waited for if that is zero.
    pub async fn run(&self, client: &Client, wait: Duration) -> Result<(), Failure> {
        let patience = match self {
            Self::AwaitAvailable(_) if wait.is_zero() => return Ok(()),
            Self::AwaitAvailable(_) => wait,
            _ => PATIENCE,
        };
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(2))
            .with_total_delay(Some(patience))
            .without_max_times();
        let may_pass = |failure: &Failure| match failure {
            Failure::Kubernetes(kube::Error::Api(status)) => status.code != 401,
            Failure::Kubernetes(_) | Failure::NotYet(_) => true,
            Failure::Damaged(_) | Failure::Changed(_) => false,
        };
        (|| self.try_once(client)).retry(backoff).sleep(tokio::time::sleep).when(may_pass).await
    }

    async fn try_once(&self, client: &Client) -> Result<(), Failure> {
        match self {
            Self::Write(object) => write(client, object).await,
            Self::Patch { target, patch, is_status: true } => {
                let patch = Patch::Merge(patch);
                api(client, target)
                    .patch_status(name(target), &PatchParams::default(), &patch)
                    .await?;
                Ok(())
            }
            Self::Patch { target, patch, is_status: false } => {
                if get(client, target).await?.is_some() {
                    merge(client, target, patch).await?;
                }
                Ok(())
            }
            Self::Rewrite { object, generation, has_status } => {
                rewrite(client, object, *generation, *has_status).await
            }
            Self::StoreAgain(like) => {
                for object in served(client, like).await? {
                    replace(client, &object).await?;
                }
                Ok(())
            }
            Self::Delete(target) => delete(client, target).await,
            Self::CheckUnchanged { like, generations } => {
                match self::generations(&served(client, like).await?) == *generations {
                    true => Ok(()),
                    false => Err(Failure::Changed(title(like))),
                }
            }
            Self::AwaitKinds { served: present, unserved } => {
                for like in present {
                    served(client, like).await?;
                }
                for like in unserved {
                    if api::list(client, like, "").await?.is_some() {
                        return Err(Failure::NotYet(format!(
                            "{} is still served",
                            like["apiVersion"]
                        )));
                    }
                }
                tokio::time::sleep(PROPAGATION).await;
                Ok(())
            }
            Self::AwaitStopped(deployment) => check_stopped(client, deployment).await,
            Self::AwaitAvailable(deployment) => {
                let found = get(client, deployment).await?.unwrap_or_default();
                match found["status"]["availableReplicas"].as_u64() {
                    Some(1..) => Ok(()),
                    _ => Err(Failure::NotYet(
                        "it has no Pod that is ready; see its Pods' events".into(),
                    )),
                }
            }
        }
    }
}

/// The generation of each of `objects`, by its UID.
pub fn generations<'a>(objects: impl IntoIterator<Item = &'a Value>) -> BTreeMap<String, i64> {
    let entry = |object: &Value| {
        let metadata = &object["metadata"];
        Some((metadata["uid"].as_str()?.to_owned(), metadata["generation"].as_i64()?))
    };
    objects.into_iter().filter_map(entry).collect()
}

async fn served(client: &Client, like: &Value) -> Result<Vec<Value>, Failure> {
    let objects = api::list(client, like, "").await?;
    objects.ok_or_else(|| Failure::NotYet(format!("{} is not served", like["apiVersion"])))
}

async fn replace(client: &Client, object: &Value) -> Result<Value, Failure> {
    let body: DynamicObject = serde_json::from_value(object.clone())?;
    Ok(json!(api(client, object).replace(name(object), &PostParams::default(), &body).await?))
}

async fn merge(client: &Client, target: &Value, patch: &Value) -> Result<(), Failure> {
    api(client, target).patch(name(target), &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}

async fn write(client: &Client, object: &Value) -> Result<(), Failure> {
    let present = get(client, object).await?.unwrap_or_default();
    let mut object = object.clone();
    let version = &present["metadata"]["resourceVersion"];
    json_patch::merge(
        &mut object["metadata"],
        &json!({"resourceVersion": version, "uid": null, "managedFields": null}),
    );
    if present.is_null() {
        let body = serde_json::from_value(object.clone())?;
        api(client, &object).create(&PostParams::default(), &body).await?;
    } else {
        replace(client, &object).await?;
    }
    Ok(())
}

async fn rewrite(
    client: &Client,
    object: &Value,
    generation: Option<i64>,
    has_status: bool,
) -> Result<(), Failure> {
    let present = get(client, object).await?.unwrap_or_default();
    let is_same = present["metadata"]["uid"] == object["metadata"]["uid"];
    match generation {
        None if !is_same => return Ok(()),
        None => {}
        Some(_) if is_same && present["spec"] == object["spec"] => {}
        Some(generation) if is_same && present["metadata"]["generation"] == generation => {}
        Some(_) => return Err(Failure::Changed(title(object))),
    }
    let mut body = object.clone();
    body["metadata"]["resourceVersion"] = present["metadata"]["resourceVersion"].clone();
    // This empties the record of who owns which field, so that we come to own none.
    body["metadata"]["managedFields"] = json!([{}]);
    let written = replace(client, &body).await?;
    if written["spec"] != object["spec"] {
        return Err(Failure::NotYet("the API server does not keep all of its spec".into()));
    }
    if has_status {
        body["metadata"] = written["metadata"].clone();
        let body = serde_json::from_value(body)?;
        api(client, object).replace_status(name(object), &PostParams::default(), &body).await?;
    }
    let managers = &object["metadata"]["managedFields"];
    if items(managers).count() > 0 {
        merge(client, object, &json!({"metadata": {"managedFields": managers}})).await?;
    }
    Ok(())
}

async fn delete(client: &Client, target: &Value) -> Result<(), Failure> {
    let Some(present) = get(client, target).await? else { return Ok(()) };
    // The manager that would remove these has been stopped.
    if ["Secret", "ProxmoxClusterIdentity"].contains(&kind(target))
        && !present["metadata"]["finalizers"].is_null()
    {
        merge(client, target, &json!({"metadata": {"finalizers": null}})).await?;
    }
    if present["metadata"]["deletionTimestamp"].is_null() {
        api(client, target).delete(name(target), &DeleteParams::background()).await?;
    }
    match get(client, target).await? {
        None => Ok(()),
        Some(_) => Err(Failure::NotYet("it is still being deleted".into())),
    }
}

async fn check_stopped(client: &Client, deployment: &Value) -> Result<(), Failure> {
    let labels = deployment["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
    let labels = Vec::from_iter(
        labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))),
    );
    let like = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace(deployment)}});
    let pods = api::list(client, &like, &labels.join(",")).await?.unwrap_or_default();
    let has_ended =
        |pod: &&Value| ["Succeeded", "Failed"].iter().any(|it| pod["status"]["phase"] == *it);
    match pods.iter().find(|pod| !has_ended(pod)) {
        None => Ok(()),
        Some(pod) => {
            Err(Failure::NotYet(format!("{} still runs; stop whatever starts it", title(pod))))
        }
    }
}
