//! The result of one check.

use std::fmt::Display;

use capve_api::conditions::Reason;
use capve_diagnosis::ConditionDetail;
use serde::Serialize;

/// What a check is about, in the order in which a set-up can go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Topic {
    Endpoint,
    Tls,
    Login,
    Version,
    Privileges,
    Quorum,
    Nodes,
    Pool,
    Ha,
    Storage,
    Snippets,
    Image,
    Bridge,
    Capacity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Machines can be made, but someone should look.
    Warning,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    pub topic: Topic,
    pub status: Status,
    pub detail: String,
    /// What to do, unless all is well.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    #[serde(skip)]
    reason: Reason,
}

impl Check {
    pub fn ok(topic: Topic, detail: impl Display) -> Self {
        let detail = detail.to_string();
        Self { topic, status: Status::Ok, detail, fix: None, reason: Reason::AsExpected }
    }

    pub fn failed(topic: Topic, reason: Reason, detail: impl Display, fix: impl Display) -> Self {
        Self {
            status: Status::Failed,
            fix: Some(fix.to_string()),
            reason,
            ..Self::ok(topic, detail)
        }
    }

    pub fn warning(topic: Topic, detail: impl Display, fix: impl Display) -> Self {
        Self { status: Status::Warning, fix: Some(fix.to_string()), ..Self::ok(topic, detail) }
    }

    /// A failure as a warning, with its reason.
    pub(crate) fn softened(self) -> Self {
        Self { status: Status::Warning, ..self }
    }

    /// The checks of several failure domains as one list. What they have in common is said once.
    pub fn combine<'a>(
        domains: impl IntoIterator<Item = (Option<&'a str>, &'a [Self])>,
    ) -> Vec<Self> {
        let mut said = Vec::new();
        let mut all = Vec::new();
        for (name, checks) in domains {
            let prefix = name.map(|name| format!("in {name}: ")).unwrap_or_default();
            let new_checks = checks.iter().filter(|check| !said.contains(check));
            all.extend(new_checks.map(|check| Self {
                detail: format!("{prefix}{}", check.detail),
                ..check.clone()
            }));
            said.extend(checks);
        }
        all
    }

    /// One detail for a condition, made of the `checks` that are at least as bad as `status`.
    pub fn condition_detail<'a>(
        checks: impl IntoIterator<Item = &'a Self>,
        status: Status,
    ) -> Option<ConditionDetail> {
        let failures: Vec<_> = checks.into_iter().filter(|check| check.status >= status).collect();
        let texts = failures.iter().map(|Self { detail, fix, .. }| {
            format!("{detail}; {}", fix.as_deref().unwrap_or_default())
        });
        Some(ConditionDetail::new(failures.first()?.reason, texts.collect::<Vec<_>>().join(". ")))
    }
}
