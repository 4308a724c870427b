//! Which of its sites a ProxmoxVM is on, or goes to.

use std::sync::Arc;

use capve_api::{ProxmoxVM, conditions::Reason, keys, vm::NamedSite};
use capve_controller::{Context, claim, connection, credentials, secret_finalizer};
use capve_diagnosis::ConditionDetail;
use capve_driver::{check_allowed, may_have_vm_of};
use capve_runtime::Object;
use capve_site::Site;
use capve_vm::{Claim, Desired, ExistingVm};
use futures::future::join_all;

pub struct SelectedSite<'a> {
    pub entry: &'a NamedSite,
    pub site: Arc<Site>,
}

async fn open<'a>(
    context: &Context,
    vm: &ProxmoxVM,
    entry: &'a NamedSite,
) -> Result<SelectedSite<'a>, ConditionDetail> {
    let login = credentials::login_for(context, vm.namespace_name(), &entry.site).await?;
    if entry.site.identity_ref.is_none() {
        secret_finalizer::hold(context, &login.secret, None).await?;
    }
    Ok(SelectedSite { entry, site: connection::connect_best(context, &login)? })
}

/// The site of the entry that the claim names; if that was renamed, of one that leads to the same
/// Proxmox.
pub async fn of_claim<'a>(
    context: &Context,
    vm: &'a ProxmoxVM,
    claim: &Claim,
) -> Result<SelectedSite<'a>, ConditionDetail> {
    let name = claim.domain.as_deref().unwrap_or_default();
    if let Some(entry) = vm.spec.sites.iter().find(|entry| entry.name == name) {
        return open(context, vm, entry).await;
    }
    for entry in &vm.spec.sites {
        if let Ok(selected) = open(context, vm, entry).await
            && selected.site.reader.identity().await == Ok(claim.site)
        {
            return Ok(selected);
        }
    }
    let message = format!(
        "VM {} is on the site {name}, which no entry of `sites` reaches; put that back",
        claim.vmid
    );
    Err(ConditionDetail::new(Reason::WrongSite, message))
}

/// The site for an object with no claim: the one that may have its VM already, or else the best for
/// a new one.
pub async fn find<'a>(
    context: &Context,
    vm: &'a ProxmoxVM,
    want_at: impl Fn(&NamedSite) -> Result<Desired, ConditionDetail>,
) -> Result<SelectedSite<'a>, ConditionDetail> {
    let owner = claim::owner(vm);
    let entries = &vm.spec.sites;
    if let [only] = &entries[..] {
        return open(context, vm, only).await;
    }
    let searches = entries.iter().map(async |entry| {
        let selected = open(context, vm, entry).await?;
        let want = want_at(entry)?;
        let may_have_it = may_have_vm_of(&selected.site, &want).await?;
        Ok((selected, want, may_have_it))
    });
    let mut sites = Vec::new();
    let mut refusals = Vec::new();
    for (entry, search) in entries.iter().zip(join_all(searches).await) {
        match search {
            Ok((selected, _, true)) => return Ok(selected),
            Ok((selected, want, false)) => sites.push((selected, want)),
            Err(detail) => refusals.push((entry, detail)),
        }
    }
    // A site that was not searched may have the VM.
    if !refusals.is_empty() && claim::existing_vm(vm)? != ExistingVm::Ignore {
        let ConditionDetail { reason, message } = combine(refusals);
        let remedy = format!("annotate the object with {}=ignore", keys::EXISTING_VM);
        return Err(ConditionDetail::new(
            reason,
            format_args!("{message}. If this object's VM cannot be there, {remedy}"),
        ));
    }

    let asks = sites.iter().filter_map(|(selected, want)| {
        let new_vm = want.goal.new_vm()?;
        Some(async move {
            check_allowed(&selected.site, want).await?.map_err(|it| ConditionDetail::from(&it))?;
            Ok(selected.site.candidate(new_vm).await?)
        })
    });
    let answers: Vec<Result<_, ConditionDetail>> = join_all(asks).await;
    if answers.is_empty() {
        return sites.pop().map(|(selected, _)| selected).ok_or_else(|| combine(refusals));
    }
    let mut candidates = Vec::new();
    for ((selected, _), answer) in sites.into_iter().zip(answers) {
        match answer {
            Ok(candidate) => candidates.push((selected, candidate)),
            Err(detail) => refusals.push((selected.entry, detail)),
        }
    }
    match context
        .sites
        .choose(&owner, &Vec::from_iter(candidates.iter().map(|(_, candidate)| candidate)))
    {
        Ok(best) => Ok(candidates.swap_remove(best).0),
        Err(no_fits) => {
            refusals.extend(
                candidates
                    .iter()
                    .map(|(selected, _)| selected.entry)
                    .zip(no_fits.iter().map(ConditionDetail::from)),
            );
            Err(combine(refusals))
        }
    }
}

fn combine(refusals: Vec<(&NamedSite, ConditionDetail)>) -> ConditionDetail {
    let mut reasons = refusals.iter().map(|(_, detail)| detail.reason);
    let shared = reasons.next().filter(|first| reasons.all(|reason| reason == *first));
    let parts = refusals.iter().map(|(entry, it)| format!("Site {}: {}", entry.name, it.message));
    ConditionDetail::new(shared.unwrap_or(Reason::Unschedulable), Vec::from_iter(parts).join(". "))
}
