//! Makes the lease library's writes conditional.
//!
//! Once the library has seen a Lease expired, it clears it whoever holds it by then. Of two
//! standbys, the slower would so depose the faster while that one is already writing.

use http::{Method, Request, Response, StatusCode};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{Client, client::Body, core::Status};
use serde_json::{Value, json};
use tower::{BoxError, service_fn};

/// A client whose patches reach only a Lease that is free, expired or held by `identity`.
pub fn guarded(client: Client, identity: String) -> Client {
    let namespace = client.default_namespace().to_owned();
    Client::new(
        service_fn(move |request| send(client.clone(), identity.clone(), request)),
        namespace,
    )
}

async fn send(
    client: Client,
    identity: String,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    if request.method() != Method::PATCH {
        return Ok(client.send(request).await?);
    }
    let lease: Lease = client.request(Request::get(request.uri().path()).body(Vec::new())?).await?;
    if lease.spec.is_some_and(|spec| is_anothers(&spec, &identity)) {
        let status = Status::failure("another manager holds the Lease", "Conflict").with_code(409);
        let body = serde_json::to_vec(&status)?.into();
        return Ok(Response::builder().status(StatusCode::CONFLICT).body(body)?);
    }
    let (head, body) = request.into_parts();
    let mut patch: Value = serde_json::from_slice(&body.collect_bytes().await?)?;
    patch["metadata"] = json!({"resourceVersion": lease.metadata.resource_version});
    Ok(client.send(Request::from_parts(head, serde_json::to_vec(&patch)?.into())).await?)
}

fn is_anothers(spec: &LeaseSpec, identity: &str) -> bool {
    let life = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    spec.holder_identity.as_ref().is_some_and(|holder| holder != identity)
        && spec.renew_time.as_ref().is_some_and(|at| Timestamp::now().duration_since(at.0) < life)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use kube::api::{Api, Patch};

    use super::*;

    /// What reaches the API server when we clear a Lease that `holder` renewed `age` seconds ago.
    async fn clear(holder: Option<&str>, age: i64) -> Option<Value> {
        let renewed = format!("{:.6}", Timestamp::now() - SignedDuration::from_secs(age));
        let spec =
            json!({"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 600});
        let lease = json!({"metadata": {"resourceVersion": "7"}, "spec": spec}).to_string();
        let (sender, bodies) = mpsc::channel();
        let server = service_fn(move |request: Request<Body>| {
            let (sender, lease) = (sender.clone(), lease.clone());
            async move {
                sender.send(request.into_body().collect_bytes().await?)?;
                Ok::<_, BoxError>(Response::new(Body::from(lease.into_bytes())))
            }
        });
        let leases =
            Api::<Lease>::default_namespaced(guarded(Client::new(server, "ns"), "us".into()));
        let patch = Patch::Strategic(json!({"spec": {"holderIdentity": null}}));
        let result = leases.patch("lease", &Default::default(), &patch).await;
        let sent = bodies.try_iter().find_map(|body| serde_json::from_slice(&body).ok());
        assert_eq!(sent.is_none(), matches!(result, Err(kube::Error::Api(s)) if s.is_conflict()));
        sent
    }

    #[tokio::test]
    async fn a_live_lease_of_another_is_not_written_and_any_other_only_as_it_was_read() {
        assert_eq!(clear(Some("them"), 1).await, None);
        for (holder, age) in [(Some("them"), 601), (Some("us"), 1), (None, 1)] {
            assert_eq!(clear(holder, age).await.unwrap()["metadata"]["resourceVersion"], "7");
        }
    }
}
