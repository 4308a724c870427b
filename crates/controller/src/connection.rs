//! Turns a `serverRef` and its Secret into a site.

use std::sync::Arc;

use capve_api::{
    conditions::Reason,
    keys,
    site::{ServerRef, SiteSpec},
};
use capve_diagnosis::ConditionDetail;
use capve_proxmox::{Credentials, Trust};
use capve_sftp::{Access, Proof};
use capve_site::{Connection, Site, Ssh};
use k8s_openapi::api::core::v1::Secret;

use crate::{
    Context,
    credentials::{self, Login},
};

const SSH_PORT: u16 = 22;

/// The site that `spec` names for an object in `namespace`. What an identity lets the object do
/// there is the concern of `identity::restrict`.
pub async fn connect(
    context: &Context,
    namespace: &str,
    spec: &SiteSpec,
) -> Result<Arc<Site>, ConditionDetail> {
    connect_best(context, &credentials::login_for(context, namespace, spec).await?)
}

/// The site through the endpoint that is the best bet.
pub fn connect_best(context: &Context, login: &Login) -> Result<Arc<Site>, ConditionDetail> {
    let (first, fallbacks) = connect_each(context, login)?;
    Ok(first.or_fallback(fallbacks))
}

/// The site through `serverRef.endpoint`, and through each of its fallbacks.
pub fn connect_each(
    context: &Context,
    Login { server, secret }: &Login,
) -> Result<(Arc<Site>, Vec<Arc<Site>>), ConditionDetail> {
    let source = format!("Secret {}", server.secret_ref.name);
    let (first, fallbacks) = connections(server, secret, &source)?;
    let open = |connection| {
        context.sites.connect(connection).map_err(|problem| {
            ConditionDetail::new(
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
) -> Result<(Connection, Vec<Connection>), ConditionDetail> {
    let tls = server.tls.clone().unwrap_or_default();
    let fingerprints = tls.fingerprints.iter().flatten().map(|fingerprint| fingerprint.parse());
    let trust = Trust {
        ca_pem: value(secret, keys::CA).map(String::from),
        fingerprints: fingerprints
            .collect::<Result<_, _>>()
            .map_err(|problem| ConditionDetail::invalid("serverRef.tls", problem))?,
        skip_verification: tls.insecure_skip_verify.unwrap_or(false),
    };
    let credentials = login(secret, source)?;
    let open = |field, endpoint: &str| {
        let endpoint =
            endpoint.parse().map_err(|problem| ConditionDetail::invalid(field, problem))?;
        Ok::<_, ConditionDetail>(Connection {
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
    let ((user, proof), spec) = (ssh_login(secret)?, server.ssh.clone().unwrap_or_default());
    Some(Ssh {
        access: Access { user, proof, fingerprints: spec.fingerprints.unwrap_or_default() },
        port: spec.port.unwrap_or(SSH_PORT),
        hosts: spec.hosts.unwrap_or_default(),
    })
}

/// An empty value counts as none: templates fill in every key.
fn value<'a>(secret: &'a Secret, key: &str) -> Option<&'a str> {
    str::from_utf8(&secret.data.as_ref()?.get(key)?.0).ok().filter(|text| !text.trim().is_empty())
}

/// The credentials in `secret`. With both a token and a password, the token is used, as it may do
/// less.
fn login(secret: &Secret, source: &str) -> Result<Credentials, ConditionDetail> {
    let pair = |id, key| value(secret, id).zip(value(secret, key));
    let [id, key] =
        [keys::TOKEN_ID, keys::TOKEN_SECRET].map(|key| value(secret, key).unwrap_or_default());
    let is_whole = id.contains('=') || key.contains('=');
    let token = (is_whole || !(id.is_empty() || key.is_empty())).then_some((id, key));
    let credentials = match (token, pair(keys::USER, keys::PASSWORD)) {
        (Some((id, token)), _) => {
            Credentials::token(id, token).map_err(|problem| problem.to_string())
        }
        (None, Some((user, password))) => {
            Credentials::password(user, password).map_err(|problem| problem.to_string())
        }
        (None, None) => Err(format!(
            "it needs {} and {}, or {} and {}",
            keys::TOKEN_ID,
            keys::TOKEN_SECRET,
            keys::USER,
            keys::PASSWORD
        )),
    };
    credentials.map_err(|problem| {
        ConditionDetail::new(Reason::InvalidCredentials, format_args!("{source}: {problem}"))
    })
}

/// The SSH user and its proof, if the Secret has both. A key wins over a password.
fn ssh_login(secret: &Secret) -> Option<(String, Proof)> {
    let key = value(secret, keys::SSH_PRIVATE_KEY).map(|key| Proof::PrivateKey(key.into()));
    // A file that a Secret is made from often ends in a line break.
    let password = value(secret, keys::SSH_PASSWORD)
        .map(|password| Proof::Password(password.trim_end_matches(['\r', '\n']).into()));
    Some((value(secret, keys::SSH_USER)?.trim().to_owned(), key.or(password)?))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn secret(data: &[(&str, &str)]) -> Secret {
        let data =
            data.iter().map(|(key, value)| (key.to_string(), ByteString(value.as_bytes().into())));
        Secret { data: Some(data.collect()), ..Secret::default() }
    }

    #[test]
    fn a_token_wins_over_a_password_and_empty_keys_do_not_count() {
        let id = |token| {
            let data = [
                (keys::TOKEN_ID, token),
                (keys::TOKEN_SECRET, "x\n"),
                (keys::USER, "root@pam"),
                (keys::PASSWORD, "y"),
            ];
            login(&secret(&data), "it").unwrap().id().to_owned()
        };
        assert_eq!(id(" a@pve!b\n"), "a@pve!b");
        assert_eq!(id(""), "root@pam");
        let whole = secret(&[(keys::TOKEN_SECRET, "a@pve!b=x")]);
        assert_eq!(login(&whole, "it").unwrap().id(), "a@pve!b");
        assert_eq!(login(&secret(&[]), "it").unwrap_err().reason, Reason::InvalidCredentials);
    }
}
