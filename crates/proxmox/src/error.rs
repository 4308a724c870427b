//! What can go wrong in a call, read from both the reason phrase and the body.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Denial, NodeName, Reply, Untrusted};

/// Replies end up in conditions and events, which must stay readable.
const MESSAGE_LIMIT: usize = 600;

/// A failed call. No variant holds a credential or a request body.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Nothing was sent.
    #[error("cannot connect to Proxmox: {0}")]
    Unreachable(String),
    /// The certificate was refused, so nothing was sent.
    #[error("Proxmox's TLS certificate is not trusted: {0}")]
    Untrusted(Untrusted),
    /// The node that took the call could not pass it on to the node it was meant for.
    #[error("the Proxmox node is unreachable from the endpoint: {0}")]
    NodeUnreachable(String),
    /// Our own earlier calls to the node had not been answered, so nothing was sent.
    #[error("earlier calls to the Proxmox node are still waiting")]
    Busy,
    /// The request went out, and may have been carried out.
    #[error("Proxmox did not answer: {0}")]
    Unanswered(String),
    #[error("Proxmox refused the credentials: {0}")]
    Unauthorized(String),
    /// The text names the path and the privilege where Proxmox does.
    #[error("Proxmox denied access: {0}")]
    Forbidden(Denial),
    #[error("Proxmox rejected {}", describe_parameters(.0))]
    InvalidParameters(BTreeMap<String, String>),
    /// Proxmox reports most failures, such as "not found" and "locked", as a plain 500.
    #[error("Proxmox answered {status}: {message}")]
    Failed { status: u16, message: String },
    #[error("node {0} lists no cluster CA, by which CAPVE tells one Proxmox cluster from another")]
    NoClusterCa(NodeName),
    #[error("the reply is not what Proxmox's API sends: {0}")]
    BadReply(String),
}

impl Error {
    /// Whether the request may have been carried out, or may still be.
    pub fn may_have_landed(&self) -> bool {
        matches!(self, Self::Unanswered(_) | Self::BadReply(_))
    }

    pub(crate) fn from_reply(reply: &Reply) -> Self {
        #[derive(Default, Deserialize)]
        struct Body {
            message: Option<String>,
            errors: Option<BTreeMap<String, String>>,
        }

        let body: Body = serde_json::from_slice(&reply.body).unwrap_or_default();
        // The body has every line of the message, but old releases and some errors send none.
        let message = [body.message.as_deref(), Some(&reply.reason)]
            .into_iter()
            .flatten()
            .map(one_line)
            .find(|text| !text.is_empty())
            .unwrap_or_else(|| "no reason given".to_owned());
        match (reply.status, body.errors) {
            (400, Some(errors)) => Self::InvalidParameters(errors),
            (401, _) => Self::Unauthorized(message),
            (403, _) => Self::Forbidden(message.into()),
            (595, _) => Self::NodeUnreachable(message),
            // 502 to 504 come from a load balancer, which may have passed the request on.
            (status @ (502..=504 | 596..=599), _) => {
                Self::Unanswered(format!("{status} {message}"))
            }
            (status, _) => Self::Failed { status, message },
        }
    }
}

fn describe_parameters(errors: &BTreeMap<String, String>) -> String {
    let each = errors.iter().map(|(name, problem)| format!("parameter {name}: {problem}"));
    one_line(&each.collect::<Vec<_>>().join("; "))
}

pub(crate) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MESSAGE_LIMIT).collect()
}

/// Text that is not the kind of value it was given as.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{subject} is not {expected}")]
pub struct InvalidValue {
    subject: String,
    expected: &'static str,
}

impl InvalidValue {
    /// Quotes `value` in the message.
    pub fn new(value: &str, expected: &'static str) -> Self {
        Self { subject: format!("{:?}", value.chars().take(80).collect::<String>()), expected }
    }

    /// An error for a value that may be secret: the message names `what` and leaves the value out.
    pub fn unquoted(what: &str, expected: &'static str) -> Self {
        Self { subject: what.to_owned(), expected }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(status: u16, reason: &str, body: &'static str) -> Error {
        Error::from_reply(&Reply { status, reason: reason.to_owned(), body: body.into() })
    }

    #[test]
    fn the_message_comes_from_the_reason_phrase_or_the_body() {
        let locked = Error::Failed { status: 500, message: "VM is locked (backup)".to_owned() };
        assert_eq!(error(500, "VM is locked (backup)", r#"{"data":null}"#), locked);
        assert_eq!(error(500, "", r#"{"message":"VM is locked (backup)\n"}"#), locked);
        assert_eq!(error(500, "VM is locked (backup)", "<html>"), locked);
    }

    #[test]
    fn a_400_names_each_parameter() {
        let error = error(400, "Parameter verification failed.", r#"{"errors":{"a":"bad\n"}}"#);
        assert_eq!(error.to_string(), "Proxmox rejected parameter a: bad");
    }

    #[test]
    fn only_a_lost_answer_may_have_landed() {
        for (status, landed) in [(401, false), (500, false), (595, false), (596, true), (504, true)]
        {
            assert_eq!(error(status, "", "").may_have_landed(), landed, "{status}");
        }
    }
}
