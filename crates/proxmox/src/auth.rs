//! API tokens, and password logins with their tickets.

use std::time::Duration;

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{AUTHORIZATION, COOKIE},
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};

use crate::{Error, InvalidValue, Params, Route, Transport, client::Call, lenient};

/// Half of a ticket's life.
const RENEW_AFTER: Duration = Duration::from_secs(3600);
const CSRF: HeaderName = HeaderName::from_static("csrfpreventiontoken");

/// Who we are to Proxmox. `Debug` leaves the secret out.
#[derive(Clone, Debug)]
pub struct Credentials {
    id: String,
    secret: SecretString,
}

impl Credentials {
    /// An API token, whose `id` is `user@realm!name`. Either part may hold the whole of it instead,
    /// as `user@realm!name=secret`.
    pub fn token(id: &str, secret: &str) -> Result<Self, InvalidValue> {
        let (id, secret) = token_parts(id.trim(), secret.trim())?;
        let is_word = |text: &str| text.chars().all(|c| c.is_ascii_graphic() && c != '=');
        if !(is_word(id) && id.split_once('!').is_some_and(|(user, _)| user.contains('@'))) {
            return Err(InvalidValue::unquoted("the token ID", "of the form user@realm!name"));
        }
        if secret.is_empty() || !is_word(secret) {
            return Err(InvalidValue::unquoted(
                "the token secret",
                "the UUID that Proxmox printed",
            ));
        }
        Ok(Self { id: id.to_owned(), secret: secret.into() })
    }

    /// The password of `user@realm`.
    pub fn password(user: &str, password: &str) -> Result<Self, InvalidValue> {
        let user = user.trim();
        if !user.contains('@') || user.contains('!') {
            return Err(InvalidValue::unquoted("the user", "of the form user@realm"));
        }
        Ok(Self { id: user.to_owned(), secret: password.trim_end_matches(['\r', '\n']).into() })
    }

    /// The user or token, as Proxmox names it in tasks and logs.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether root-only settings are open to us. They are not to a token, even one of root's.
    pub fn is_root(&self) -> bool {
        self.id == "root@pam"
    }

    fn is_token(&self) -> bool {
        self.id.contains('!')
    }
}

fn token_parts<'a>(id: &'a str, secret: &'a str) -> Result<(&'a str, &'a str), InvalidValue> {
    let whole = |text: &'a str| text.trim_start_matches("PVEAPIToken=").split_once('=');
    let from_id = whole(id).unwrap_or((id, ""));
    let from_secret = whole(secret).unwrap_or(("", secret));
    let agreed = |a: &'a str, b: &'a str| match (a, b) {
        ("", only) | (only, "") => Ok(only),
        _ if a == b => Ok(a),
        _ => Err(InvalidValue::unquoted(
            "the whole token that was given",
            "the one that the other value names",
        )),
    };
    Ok((agreed(from_id.0, from_secret.0)?, agreed(from_id.1, from_secret.1)?))
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.secret.expose_secret() == other.secret.expose_secret()
    }
}

/// Credentials, and the ticket that they were last exchanged for.
pub(crate) struct Session {
    pub credentials: Credentials,
    ticket: Mutex<Option<(HeaderMap, Instant)>>,
}

impl Session {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, ticket: Mutex::default() }
    }

    /// The headers that authenticate a request. Callers that find no fresh ticket share one login.
    pub async fn headers(&self, transport: &dyn Transport) -> Result<HeaderMap, Error> {
        let Credentials { id, secret } = &self.credentials;
        if self.credentials.is_token() {
            let token = sensitive(&format!("PVEAPIToken={id}={}", secret.expose_secret()))?;
            return Ok(HeaderMap::from_iter([(AUTHORIZATION, token)]));
        }
        let mut ticket = self.ticket.lock().await;
        if let Some((headers, _)) = ticket.as_ref().filter(|(_, at)| at.elapsed() < RENEW_AFTER) {
            return Ok(headers.clone());
        }
        let headers = self.log_in(transport).await?;
        *ticket = Some((headers.clone(), Instant::now()));
        Ok(headers)
    }

    /// Drops a ticket that Proxmox refused. Returns whether a new login could help.
    pub async fn forget_ticket(&self) -> bool {
        self.ticket.lock().await.take().is_some()
    }

    async fn log_in(&self, transport: &dyn Transport) -> Result<HeaderMap, Error> {
        #[derive(Deserialize)]
        struct Login {
            ticket: String,
            #[serde(rename = "CSRFPreventionToken", default)]
            csrf: String,
            #[serde(rename = "NeedTFA", default, deserialize_with = "lenient::flag")]
            needs_second_factor: bool,
        }

        let params = Params::new()
            .with("username", &self.credentials.id)
            .with("password", self.credentials.secret.expose_secret());
        let call = Call::new(Route::Login).params(&params);
        let login: Login = call.read(&call.send(transport, HeaderMap::new()).await?)?;
        if login.needs_second_factor {
            return Err(Error::Unauthorized(
                "the user needs a second factor; use an API token".into(),
            ));
        }
        Ok(HeaderMap::from_iter([
            (COOKIE, sensitive(&format!("PVEAuthCookie={}", login.ticket))?),
            (CSRF, sensitive(&login.csrf)?),
        ]))
    }
}

fn sensitive(text: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|_| Error::Unauthorized("the ticket does not fit in an HTTP header".into()))?;
    value.set_sensitive(true);
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_of_root_is_not_root() {
        assert!(!Credentials::token("root@pam!ci", "x").unwrap().is_root());
        assert!(Credentials::password("root@pam", "x").unwrap().is_root());
    }

    #[test]
    fn a_token_may_be_pasted_whole_into_either_part() {
        for (id, secret) in [
            (" a@pve!b\r\n", "\tx "),
            ("a@pve!b=x", ""),
            ("", "a@pve!b=x"),
            ("a@pve!b", "PVEAPIToken=a@pve!b=x"),
            ("a@pve!b=x", "x"),
        ] {
            assert_eq!(Credentials::token(id, secret), Credentials::token("a@pve!b", "x"), "{id}");
        }
        for (id, secret) in
            [("a@pve!b=x", "y"), ("a@pve!c", "a@pve!b=x"), ("a@pve!b", ""), ("", "x")]
        {
            assert!(Credentials::token(id, secret).is_err(), "{id}");
        }
    }

    #[test]
    fn secrets_reach_neither_debug_output_nor_errors() {
        assert!(!format!("{:?}", Credentials::token("a@pve!b", "hunter2")).contains("hunter2"));
        let error = Credentials::token("a@pve!b=hunter2", "x").unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
