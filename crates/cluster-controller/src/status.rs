//! The one writer of a ProxmoxCluster's status.

use capve_api::{
    ProxmoxCluster,
    capi::Initialization,
    conditions::{ConditionType, Reason},
};
use capve_controller::{Conditions, Context, Finding, Object};
use capve_site::Health;

pub enum Outcome {
    Paused,
    Connected(Health),
    NotReady(Finding),
}

/// Writes the status if it has changed. Returns whether nothing is wrong.
pub async fn report(
    context: &Context,
    object: &ProxmoxCluster,
    outcome: Outcome,
) -> kube::Result<bool> {
    let mut status = object.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(status.conditions.take(), object.metadata.generation);
    conditions.set_paused(matches!(outcome, Outcome::Paused));
    let (finding, is_news) = match outcome {
        Outcome::Paused => (None, false),
        Outcome::NotReady(finding) => {
            let is_news = conditions.set_false(ConditionType::Ready, &finding);
            (Some(finding), is_news)
        }
        // A false `Ready` suspends remediation, so a site that answers is ready whatever else is wrong.
        Outcome::Connected(health) => {
            (status.initialization, status.ready) = (Some(Initialization::PROVISIONED), Some(true));
            status.proxmox_version = Some(health.version.to_string());
            conditions.set_true(ConditionType::Ready, Reason::Connected);
            let no_quorum = (!health.quorate).then(|| {
                Finding::new(Reason::NoQuorum, "Proxmox has no quorum, and so refuses every change")
            });
            let finding = no_quorum.or(health.storage_problem.as_ref().map(Finding::from));
            let is_news = conditions.set_unless(ConditionType::Schedulable, finding.as_ref());
            (finding, is_news)
        }
    };
    status.conditions = conditions.into_list();

    if object.status.as_ref() != Some(&status) {
        object.write_status(&context.client, &status).await?;
    }
    if let Some(finding) = finding.as_ref().filter(|finding| is_news && finding.is_fault()) {
        context.warn(object, finding).await;
    }
    Ok(finding.is_none())
}
