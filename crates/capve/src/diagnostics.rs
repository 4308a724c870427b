//! Serves `/metrics` as Cluster API's managers do: over HTTPS, to those whom Kubernetes lets get that path.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Context as _;
use axum::{
    Router,
    extract::{Request, State},
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE},
    },
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use capve_controller::{Context, metrics::scrape};
use clap::Args;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::{listen_address, tls::TlsListener};

const PATH: &str = "/metrics";
/// How many callers are reviewed at once, so that strangers cannot flood the API server through us.
const CONCURRENT_REVIEWS: usize = 2;

#[derive(Args)]
#[group(id = "diagnostics")]
pub struct Options {
    /// Where to serve /metrics; ":PORT" is every interface [default: nowhere]
    #[arg(long, value_name = "ADDRESS", value_parser = listen_address::parse)]
    diagnostics_address: Option<SocketAddr>,
    /// Serve /metrics over plain HTTP, to anyone
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set, requires = "diagnostics_address")]
    insecure_diagnostics: bool,
}

/// Starts the server, if there is to be one.
pub async fn serve(options: &Options, context: Arc<Context>) -> anyhow::Result<()> {
    let Some(address) = options.diagnostics_address else { return Ok(()) };
    let listener = TcpListener::bind(address).await.with_context(|| {
        format!("cannot serve metrics on {address}; choose another --diagnostics-address")
    })?;
    let address = listener.local_addr()?;
    let reviewer =
        Reviewer { client: context.client.clone(), turns: Semaphore::new(CONCURRENT_REVIEWS) };
    let metrics = async move || ([(CONTENT_TYPE, capve_metrics::CONTENT_TYPE)], scrape(&context));
    let routes = Router::new().route(PATH, get(metrics));
    if options.insecure_diagnostics {
        tracing::info!("serving http://{address}{PATH}");
        tokio::spawn(axum::serve(listener, routes).into_future());
    } else {
        tracing::info!("serving https://{address}{PATH}");
        let routes = routes.route_layer(middleware::from_fn_with_state(Arc::new(reviewer), guard));
        tokio::spawn(axum::serve(TlsListener::self_signed(listener)?, routes).into_future());
    }
    Ok(())
}

/// Why a caller gets no metrics.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("send a Kubernetes token that is valid, as `Authorization: Bearer <token>`")]
    Unauthenticated,
    #[error("{0} needs a ClusterRole with the verb get on the nonResourceURL {PATH}")]
    Forbidden(String),
    #[error("Kubernetes could not be asked about the caller; see the manager's log")]
    Unreviewed(#[from] kube::Error),
}

async fn guard(State(reviewer): State<Arc<Reviewer>>, request: Request, next: Next) -> Response {
    let Err(refusal) = reviewer.admit(request.headers()).await else {
        return next.run(request).await;
    };
    let status = match &refusal {
        Refusal::Unauthenticated => StatusCode::UNAUTHORIZED,
        Refusal::Forbidden(_) => StatusCode::FORBIDDEN,
        Refusal::Unreviewed(error) => {
            tracing::warn!(%error, "cannot review a request for the metrics");
            StatusCode::INTERNAL_SERVER_ERROR
        }
    };
    (status, format!("{refusal}\n")).into_response()
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Asks Kubernetes who a caller is, and whether they may read the metrics.
struct Reviewer {
    client: Client,
    turns: Semaphore,
}

impl Reviewer {
    async fn admit(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let token = bearer_token(headers).ok_or(Refusal::Unauthenticated)?;
        let _turn = self.turns.acquire().await;
        let user = self.identify(token).await?.ok_or(Refusal::Unauthenticated)?;
        let name = user.username.clone().unwrap_or_default();
        if self.may_read(user).await? { Ok(()) } else { Err(Refusal::Forbidden(name)) }
    }

    async fn identify(&self, token: &str) -> kube::Result<Option<UserInfo>> {
        let spec = TokenReviewSpec { token: token.to_owned().into(), audiences: None };
        let review = TokenReview { spec, ..Default::default() };
        let answer = Api::all(self.client.clone()).create(&Default::default(), &review).await?;
        Ok(answer.status.filter(|it| it.authenticated == Some(true)).and_then(|it| it.user))
    }

    async fn may_read(&self, user: UserInfo) -> kube::Result<bool> {
        let access = NonResourceAttributes { path: Some(PATH.into()), verb: Some("get".into()) };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(access),
            resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let answer = Api::all(self.client.clone()).create(&Default::default(), &review).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}
