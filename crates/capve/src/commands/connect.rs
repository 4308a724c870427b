//! The checks that come before any other: reachability, TLS, the login and the version.

use std::sync::Arc;

use anyhow::Result;
use capve_api::conditions::Reason;
use capve_preflight::{Check, Topic, check_version};
use capve_proxmox::{Client, Error, Https, Version};
use capve_site::{Connection, Site, Sites};

use super::{NoAnswer, target::Target};

const GET_THE_CA: &str =
    "export PROXMOX_CA_BASE64=$(ssh root@<node> base64 -w0 /etc/pve/pve-root-ca.pem)";

/// The site through the first endpoint that answers, and its version.
pub async fn open(sites: &Sites, target: &Target) -> Result<(Arc<Site>, Version)> {
    let mut first_error = None;
    for connection in target.connections() {
        let site = sites.connect(connection.clone())?;
        match site.reader.version().await {
            Ok(version) => return Ok((site, version)),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.map_or(NoAnswer("there is no endpoint".into()), NoAnswer::from).into())
}

/// The checks of one endpoint, up to the first that fails, and its client if it accepts the login.
pub async fn check(
    connection: &Connection,
    target: &Target,
) -> Result<(Vec<Check>, Option<Client>)> {
    let Connection { endpoint, trust, credentials, .. } = connection;
    let https = Arc::new(Https::new(endpoint.clone(), trust)?);
    let client = Client::new(https.clone(), credentials.clone());
    let answer = client.version().await;
    let then = if target.is_from_manifest { ", and generate the file again" } else { "" };

    let mut checks = Vec::new();
    let failed =
        |topic, reason, error: &Error, fix: String| Check::failed(topic, reason, error, fix);
    match &answer {
        Ok(_) | Err(Error::Untrusted(_) | Error::Unauthorized(_)) => {
            checks.push(Check::ok(Topic::Endpoint, endpoint));
        }
        Err(error) => {
            let fix = "check the address, the network and any firewall";
            let check =
                failed(Topic::Endpoint, Reason::ProxmoxUnreachable, error, format!("{fix}{then}"));
            return Ok((vec![check], None));
        }
    }

    let presented =
        https.presented().map(|fingerprint| fingerprint.to_string()).unwrap_or_default();
    checks.push(match &answer {
        Err(error @ Error::Untrusted(refusal)) if refusal.is_public => {
            let fix = format!(
                "a public CA has signed it, so unset PROXMOX_CA_BASE64, PROXMOX_CA_FILE and PROXMOX_FINGERPRINT, and use the name that it is for{then}"
            );
            checks.push(failed(Topic::Tls, Reason::CertificateNotTrusted, error, fix));
            return Ok((checks, None));
        }
        Err(error @ Error::Untrusted(_)) => {
            let fix = format!(
                "for Proxmox's own certificate, {GET_THE_CA}, and use the node's name or first address; for one from a CA of yours, set PROXMOX_CA_FILE to that CA; or, if the web interface shows the same fingerprint under System > Certificates, export PROXMOX_FINGERPRINT={presented}{then}"
            );
            checks.push(failed(Topic::Tls, Reason::CertificateNotTrusted, error, fix));
            return Ok((checks, None));
        }
        _ if trust.skip_verification => Check::warning(
            Topic::Tls,
            "the certificate is not verified, so anyone on the network can take the token",
            format!("replace insecureSkipVerify with ca.crt, or with the fingerprint {presented}"),
        ),
        _ if trust.ca_pem.is_none() && !trust.fingerprints.is_empty() => Check::warning(
            Topic::Tls,
            format!("trusted by its fingerprint {presented}, and so only until Proxmox renews it"),
            "give the CA that has signed it instead, or nothing if that is a public one",
        ),
        _ => Check::ok(Topic::Tls, format!("trusted; its SHA-256 fingerprint is {presented}")),
    });

    match answer {
        Ok(version) => {
            checks.extend([Check::ok(Topic::Login, credentials.id()), check_version(&version)])
        }
        Err(error) => {
            let fix = format!(
                "check the secret of {}, and that it has not expired{then}",
                credentials.id()
            );
            checks.push(failed(Topic::Login, Reason::AuthenticationFailed, &error, fix));
            return Ok((checks, None));
        }
    }
    Ok((checks, Some(client)))
}
