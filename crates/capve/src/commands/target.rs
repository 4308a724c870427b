//! Which Proxmox a command talks to, and as whom: from a manifest, or else from the environment.

use std::{env, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use capve_api::{keys, site::ServerRef};
use capve_controller::connection;
use capve_proxmox::Endpoint;
use capve_site::Connection;
use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::manifest::{Manifest, Part};
use crate::files;

pub struct Target {
    pub first: Connection,
    pub fallbacks: Vec<Connection>,
    /// Whether the credentials are those of a manifest's Secret.
    pub is_from_manifest: bool,
}

/// A variable that has a value. A file with Windows line ends leaves white space in each.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Target {
    pub fn from_environment() -> Result<Self> {
        let mut server = ServerRef::default();
        server.endpoint = variable("PROXMOX_URL")
            .context("set PROXMOX_URL to any Proxmox node, such as https://pve1.example:8006")?;
        server.endpoint.parse::<Endpoint>().context("cannot use PROXMOX_URL")?;
        let fingerprints = variable("PROXMOX_FINGERPRINT").unwrap_or_default();
        let fingerprints = fingerprints.split(',').map(str::trim).filter(|text| !text.is_empty());
        for text in fingerprints {
            text.parse::<capve_proxmox::Fingerprint>().context("cannot use PROXMOX_FINGERPRINT")?;
            server
                .tls
                .get_or_insert_default()
                .fingerprints
                .get_or_insert_default()
                .push(text.into());
        }
        Self::new(&server, &secret_in_environment()?, "the environment", false)
    }

    /// One for each part. The environment's credentials never go to more than one Proxmox.
    pub fn of_manifest(manifest: &Manifest) -> Result<Vec<Self>> {
        let targets = manifest.parts.iter().map(Self::from_part).collect::<Result<Vec<_>>>()?;
        let unknown = manifest.parts.iter().filter(|part| part.server.is_none());
        let mut identities = unknown.map(|part| &part.domain.site.identity_ref);
        ensure!(
            identities.next().is_none_or(|one| identities.all(|other| other == one)),
            "the file names several identities, and the environment has one Proxmox; add them and their Secrets to the file"
        );
        let mut lacking = targets.iter().filter(|target| !target.is_from_manifest);
        ensure!(
            lacking.next().is_none_or(|one| lacking.all(|other| other.first == one.first)),
            "the file names several Proxmox clusters, and the environment has the credentials of one; add their Secrets to the file"
        );
        Ok(targets)
    }

    /// A manifest with its Secret is judged as it stands, whatever the environment has.
    fn from_part(part: &Part) -> Result<Self> {
        let Some(server) = &part.server else {
            return Self::from_environment().context(
                "the file lacks the ProxmoxClusterIdentity that it names, so Proxmox and the credentials must be in the environment",
            );
        };
        let name = &server.secret_ref.name;
        if let Some(secret) = &part.secret {
            return Self::new(server, secret, &format!("Secret {name}"), true);
        }
        let context = || {
            format!("the file has no Secret {name}, so the credentials must be in the environment")
        };
        let target = Self::new(
            server,
            &secret_in_environment().with_context(context)?,
            "the environment",
            false,
        )?;
        let own = variable("PROXMOX_URL").and_then(|url| url.parse::<Endpoint>().ok());
        ensure!(
            own.is_none_or(|own| target.connections().any(|known| known.endpoint == own)),
            "the file's endpoint is {}, and the environment's credentials are for PROXMOX_URL, which is another; add Secret {name} to the file, or change the variables",
            target.first.endpoint
        );
        Ok(target)
    }

    fn new(
        server: &ServerRef,
        secret: &Secret,
        source: &str,
        is_from_manifest: bool,
    ) -> Result<Self> {
        let (first, fallbacks) = connection::connections(server, secret, source)
            .map_err(|detail| anyhow!(detail.message))?;
        Ok(Self { first, fallbacks, is_from_manifest })
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        std::iter::once(&self.first).chain(&self.fallbacks)
    }
}

/// The Secret that the cluster template would make of the variables.
fn secret_in_environment() -> Result<Secret> {
    let login = [keys::TOKEN_ID, keys::TOKEN_SECRET, keys::USER, keys::PASSWORD];
    let ssh = [keys::SSH_USER, keys::SSH_PRIVATE_KEY, keys::SSH_PASSWORD];
    let read = |key| Some((key, env::var(key).ok()?));
    let mut values: Vec<_> = login.into_iter().filter_map(read).collect();
    if values.is_empty() {
        bail!(
            "set PROXMOX_TOKENID and PROXMOX_SECRET; `capve role` prints the commands that make a token"
        );
    }
    values.extend(ssh.into_iter().filter_map(read));
    values.extend(ca_in_environment()?.map(|pem| (keys::CA, pem)));
    let data = values.into_iter().map(|(key, value)| (key.to_owned(), ByteString(value.into())));
    Ok(Secret { data: Some(data.collect()), ..Secret::default() })
}

fn ca_in_environment() -> Result<Option<String>> {
    if let Some(encoded) = variable("PROXMOX_CA_BASE64") {
        let bytes = BASE64_STANDARD.decode(encoded.replace(char::is_whitespace, "")).ok();
        let pem = bytes.as_deref().and_then(files::decode);
        return pem.map(Some).context(
            "PROXMOX_CA_BASE64 is not base64; set it to what `base64 -w0 /etc/pve/pve-root-ca.pem` prints",
        );
    }
    let read = |path: String| {
        let pem = files::read_text(Path::new(&path)).context("cannot use PROXMOX_CA_FILE")?;
        ensure!(!pem.trim().is_empty(), "PROXMOX_CA_FILE {path} is empty");
        Ok(pem)
    };
    variable("PROXMOX_CA_FILE").map(read).transpose()
}
