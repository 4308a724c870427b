//! Reads the site fields of a spec.

use std::{fmt::Display, str::FromStr, sync::Arc, time::Duration};

use capve_api::{
    conditions::Reason,
    keys,
    site::{BootstrapDelivery, ServerRef, SiteSpec},
};
use capve_proxmox::{ByteSize, StorageId, Trust};
use capve_scheduler::{Limits, StorageWishes, VmIdRange};
use capve_sftp::Access;
use capve_site::{Connection, Site, Ssh};
use capve_vm::Concurrency;
use k8s_openapi::api::core::v1::Secret;

use crate::{Context, Finding, credentials};

const SSH_PORT: u16 = 22;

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

/// A field such as `10m`, whose form the CRD has checked.
pub fn duration(text: &Option<String>) -> Option<Duration> {
    Duration::try_from(text.as_ref()?.parse::<jiff::SignedDuration>().ok()?).ok()
}

/// The storage for snippets, and the directory to make it in. `None` if the site uses none.
pub fn snippet_storage(spec: &SiteSpec) -> Result<Option<(StorageId, String)>, Finding> {
    let uses_snippets = spec.bootstrap_delivery == Some(BootstrapDelivery::Snippets);
    let Some(storage) = spec.storage.as_ref().filter(|_| uses_snippets) else { return Ok(None) };
    let with_path = |id: StorageId| {
        let path = given(&storage.path).map_or(format!("/var/lib/vz/{id}"), String::from);
        (id, path)
    };
    Ok(parse("storage.name", given(&storage.name))?.map(with_path))
}

pub fn storages(spec: &SiteSpec) -> Result<StorageWishes, Finding> {
    let snippets = snippet_storage(spec)?.map(|(id, _)| id);
    Ok(StorageWishes {
        disk: parse("diskStorage", given(&spec.disk_storage))?,
        image: parse("imageStorage", given(&spec.image_storage))?,
        snippets: snippets.is_some(),
        seed: snippets.or(parse("seedStorage", given(&spec.seed_storage))?),
        ..StorageWishes::default()
    })
}

pub fn limits(spec: &SiteSpec) -> Limits {
    let (own, default) = (spec.scheduling.clone().unwrap_or_default(), Limits::default());
    Limits {
        cpu_overcommit: own.cpu_overcommit.unwrap_or(default.cpu_overcommit),
        memory_overcommit: own.memory_overcommit.unwrap_or(default.memory_overcommit),
        reserved_memory: ByteSize(u64::from(own.reserved_memory.unwrap_or(0)) << 20),
        storage_overcommit: own.storage_overcommit.unwrap_or(default.storage_overcommit),
    }
}

pub fn concurrency(spec: &SiteSpec) -> Concurrency {
    let (own, default) =
        (spec.storage_concurrency.clone().unwrap_or_default(), Concurrency::default());
    Concurrency { min: own.min.unwrap_or(default.min), max: own.max.unwrap_or(default.max) }
}

pub fn vmid_range(spec: &SiteSpec) -> Result<Option<VmIdRange>, Finding> {
    parse("scheduling.vmIDRange", spec.scheduling.as_ref().and_then(|own| given(&own.vm_id_range)))
}

/// The site that `spec` names for an object in `namespace`, through the endpoint that is the best bet.
pub async fn connect(
    context: &Context,
    namespace: &str,
    spec: &SiteSpec,
) -> Result<Arc<Site>, Finding> {
    let secret = credentials::find(context, namespace, &spec.server_ref.secret_ref).await?;
    let (first, fallbacks) = connect_each(context, spec, &secret)?;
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
            ssh: ssh(server, secret),
        })
    };
    let fallbacks = server
        .fallback_endpoints
        .iter()
        .flatten()
        .map(|endpoint| open("serverRef.fallbackEndpoints", endpoint));
    Ok((open("serverRef.endpoint", &server.endpoint)?, fallbacks.collect::<Result<_, _>>()?))
}

/// A missing login is no fault yet: only writing snippets needs one.
fn ssh(server: &ServerRef, secret: &Secret) -> Option<Ssh> {
    let ((user, proof), spec) =
        (credentials::ssh_login(secret)?, server.ssh.clone().unwrap_or_default());
    Some(Ssh {
        access: Access { user, proof, fingerprints: spec.fingerprints.unwrap_or_default() },
        port: spec.port.unwrap_or(SSH_PORT),
        hosts: spec.hosts.unwrap_or_default(),
    })
}
