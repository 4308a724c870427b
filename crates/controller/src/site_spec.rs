//! Reads the site fields of a spec.

use std::{fmt::Display, str::FromStr, sync::Arc};

use capve_api::{
    conditions::Reason,
    keys,
    site::{ServerRef, SiteSpec},
};
use capve_proxmox::Trust;
use capve_scheduler::StorageWishes;
use capve_site::{Connection, Site};
use k8s_openapi::api::core::v1::Secret;

use crate::{Context, Finding, credentials};

/// An optional text field. CAPPX's manifests write an empty string for "not set".
pub fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

/// Parses an optional field, and names it if that fails.
pub fn parse<T: FromStr<Err: Display>>(
    field: &str,
    text: Option<&str>,
) -> Result<Option<T>, Finding> {
    text.map(|text| text.parse().map_err(|problem| Finding::invalid(field, problem))).transpose()
}

pub fn storages(spec: &SiteSpec) -> Result<StorageWishes, Finding> {
    Ok(StorageWishes {
        disk: parse("diskStorage", given(&spec.disk_storage))?,
        image: parse("imageStorage", given(&spec.image_storage))?,
        seed: parse("seedStorage", given(&spec.seed_storage))?,
    })
}

/// The site that `spec` names, with the credentials in `secret`, through the endpoint that is the best bet.
pub fn connect(context: &Context, spec: &SiteSpec, secret: &Secret) -> Result<Arc<Site>, Finding> {
    let (first, fallbacks) = connect_each(context, spec, secret)?;
    Ok(first.or_fallback(fallbacks))
}

/// The site through `serverRef.endpoint`, and through each of its fallbacks.
pub fn connect_each(
    context: &Context,
    spec: &SiteSpec,
    secret: &Secret,
) -> Result<(Arc<Site>, Vec<Arc<Site>>), Finding> {
    let source = format!("Secret {}", spec.server_ref.secret_ref.name);
    let (first, fallbacks) = connections(&spec.server_ref, secret, &source)?;
    let open = |connection| {
        context.sites.connect(connection).map_err(|problem| {
            Finding::new(
                Reason::InvalidCredentials,
                format_args!("{} in {source}: {problem}", keys::CA),
            )
        })
    };
    Ok((open(first)?, fallbacks.into_iter().map(open).collect::<Result<_, _>>()?))
}

/// How to reach `server`'s endpoint, and each of its fallbacks. Errors call the Secret `source`.
pub fn connections(
    server: &ServerRef,
    secret: &Secret,
    source: &str,
) -> Result<(Connection, Vec<Connection>), Finding> {
    let tls = server.tls.clone().unwrap_or_default();
    let fingerprints = tls.fingerprints.iter().flatten().map(|fingerprint| fingerprint.parse());
    let trust = Trust {
        ca_pem: credentials::value(secret, keys::CA).map(String::from),
        fingerprints: fingerprints
            .collect::<Result<_, _>>()
            .map_err(|problem| Finding::invalid("serverRef.tls", problem))?,
        skip_verification: tls.insecure_skip_verify.unwrap_or(false),
    };
    let credentials = credentials::login(secret, source)?;
    let open = |field, endpoint: &str| {
        let endpoint = endpoint.parse().map_err(|problem| Finding::invalid(field, problem))?;
        Ok::<_, Finding>(Connection {
            endpoint,
            trust: trust.clone(),
            credentials: credentials.clone(),
        })
    };
    let fallbacks = server
        .fallback_endpoints
        .iter()
        .flatten()
        .map(|endpoint| open("serverRef.fallbackEndpoints", endpoint));
    Ok((open("serverRef.endpoint", &server.endpoint)?, fallbacks.collect::<Result<_, _>>()?))
}
