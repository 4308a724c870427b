//! Builds requests, authenticates them and reads their replies.

use std::{fmt::Display, pin::Pin, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{Credentials, Error, NodeName, Params, Request, Route, Transport, auth::Session};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A connection to one Proxmox cluster under one identity. Clones share it.
#[derive(Clone)]
pub struct Client {
    transport: Arc<dyn Transport>,
    session: Arc<Session>,
}

impl Client {
    pub fn new(transport: Arc<dyn Transport>, credentials: Credentials) -> Self {
        Self { transport, session: Arc::new(Session::new(credentials)) }
    }

    /// The same identity, by way of another node of the cluster.
    pub fn through(&self, transport: Arc<dyn Transport>) -> Self {
        Self { transport, session: self.session.clone() }
    }

    pub fn credentials(&self) -> &Credentials {
        &self.session.credentials
    }

    /// Sends `call`, and reads its reply.
    pub(crate) async fn send<T: DeserializeOwned>(&self, call: Call) -> Result<T, Error> {
        call.read(&self.authenticated(&call).await?)
    }

    /// The body of the reply to `call`. Only a read is repeated, once, after a refused ticket has
    /// been replaced. The future is boxed, so that it is compiled once for all calls.
    fn authenticated<'a>(
        &'a self,
        call: &'a Call,
    ) -> Pin<Box<dyn Future<Output = Result<Bytes, Error>> + Send + 'a>> {
        Box::pin(async move {
            let transport = &*self.transport;
            let mut result = call.send(transport, self.session.headers(transport).await?).await;
            let stale_ticket =
                matches!(result, Err(Error::Unauthorized(_))) && self.session.forget_ticket().await;
            if stale_ticket && call.route.method() == Method::GET {
                result = call.send(transport, self.session.headers(transport).await?).await;
            }
            if let Err(Error::Forbidden(denial)) = &mut result {
                denial.caller = self.credentials().id().to_owned();
            }
            result
        })
    }
}

/// A request that lacks only its credentials.
pub(crate) struct Call {
    route: Route,
    node: Option<NodeName>,
    target: String,
    body: Option<(&'static str, Bytes)>,
}

impl Call {
    pub fn new(route: Route) -> Self {
        Self { route, node: None, target: route.template().to_owned(), body: None }
    }

    pub fn on(route: Route, node: &NodeName) -> Self {
        Self { node: Some(node.clone()), ..Self::new(route) }.path("{node}", node)
    }

    /// Marks the call as one that `node` works on, whichever node its path names.
    pub fn served_by(self, node: &NodeName) -> Self {
        Self { node: Some(node.clone()), ..self }
    }

    /// Fills one placeholder of the path; `value` stays inside that segment.
    pub fn path(mut self, placeholder: &str, value: impl Display) -> Self {
        let segment = utf8_percent_encode(&value.to_string(), SEGMENT).to_string();
        self.target = self.target.replace(placeholder, &segment);
        self
    }

    /// Proxmox refuses a body on GET and DELETE, so their parameters go in the query.
    pub fn params(mut self, params: &Params) -> Self {
        if matches!(self.route.method(), Method::GET | Method::DELETE) {
            self.target = format!("{}?{}", self.target, params.encode());
            return self;
        }
        self.body("application/x-www-form-urlencoded", params.encode().into())
    }

    pub fn body(self, content_type: &'static str, bytes: Bytes) -> Self {
        Self { body: Some((content_type, bytes)), ..self }
    }

    /// Returns the body of the reply.
    pub async fn send(
        &self,
        transport: &dyn Transport,
        mut headers: HeaderMap,
    ) -> Result<Bytes, Error> {
        let mut body = Bytes::new();
        if let Some((content_type, bytes)) = &self.body {
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
            headers.insert(header::CONTENT_LENGTH, bytes.len().into());
            body = bytes.clone();
        }
        let Self { route, target, .. } = self;
        let request = Request {
            route: *route,
            node: self.node.clone(),
            target: target.clone(),
            headers,
            body,
        };
        let reply = transport.send(request).await?;
        tracing::debug!(method = %route.method(), path = target, status = reply.status, "Proxmox call");
        if reply.status != 200 {
            return Err(Error::from_reply(&reply));
        }
        Ok(reply.body)
    }

    /// The data in the body of a reply to this call.
    pub fn read<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, Error> {
        #[derive(Deserialize)]
        struct Envelope<T> {
            data: T,
        }

        // serde's own message may quote the reply, which for a login holds the ticket.
        serde_json::from_slice::<Envelope<T>>(body).map(|envelope| envelope.data).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            Error::BadReply(format!("cannot read {} at {line}:{column}", self.route.template()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_in_its_path_segment() {
        let call = Call::on(Route::DeleteVolume, &"pve1".parse().unwrap())
            .path("{storage}", "{volume}")
            .path("{volume}", "s:iso/../a?b#c");
        assert_eq!(
            call.target,
            "/nodes/pve1/storage/%7Bvolume%7D/content/s%3Aiso%2F..%2Fa%3Fb%23c"
        );
    }
}
