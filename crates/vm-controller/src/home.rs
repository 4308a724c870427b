//! Which of its sites a ProxmoxVM is on, or goes to.

use std::sync::Arc;

use capve_api::{ProxmoxVM, conditions::Reason, keys, vm::NamedSite};
use capve_controller::{Context, Finding, Object, claim};
use capve_site::Site;
use capve_vm::{Blueprint, Claim};
use futures::future::join_all;

use crate::secrets;

pub struct Home<'a> {
    pub entry: &'a NamedSite,
    pub site: Arc<Site>,
}

async fn open<'a>(
    context: &Context,
    vm: &ProxmoxVM,
    entry: &'a NamedSite,
) -> Result<Home<'a>, Finding> {
    Ok(Home { entry, site: secrets::connect(context, vm, &entry.site).await? })
}

/// Of the entry that the claim names; if that was renamed, of one that leads to the same Proxmox.
pub async fn of_claim<'a>(
    context: &Context,
    vm: &'a ProxmoxVM,
    claim: &Claim,
) -> Result<Home<'a>, Finding> {
    let name = claim.domain.as_deref().unwrap_or_default();
    if let Some(entry) = vm.spec.sites.iter().find(|entry| entry.name == name) {
        return open(context, vm, entry).await;
    }
    for entry in &vm.spec.sites {
        if let Ok(home) = open(context, vm, entry).await
            && home.site.identity().await == Ok(claim.site)
        {
            return Ok(home);
        }
    }
    let message = format!(
        "VM {} is on the site {name}, which no entry of `sites` reaches; put that back",
        claim.vmid
    );
    Err(Finding::new(Reason::WrongSite, message))
}

/// For an object with no claim: the site that has its VM already, or else the best for a new one.
/// With no `blueprint` to make one from, that is any.
pub async fn find<'a>(
    context: &Context,
    vm: &'a ProxmoxVM,
    blueprint: Option<impl Fn(&NamedSite) -> Result<Blueprint, Finding>>,
) -> Result<Home<'a>, Finding> {
    let (owner, entries) = (claim::owner(vm), &vm.spec.sites);
    if let [only] = &entries[..] {
        return open(context, vm, only).await;
    }
    let searches = entries.iter().map(async |entry| {
        let home = open(context, vm, entry).await?;
        let has_it = home.site.has_vm_of(&owner).await?;
        Ok((home, has_it))
    });
    let (mut homes, mut refusals) = (Vec::new(), Vec::new());
    for (entry, search) in entries.iter().zip(join_all(searches).await) {
        match search {
            Ok((home, true)) => return Ok(home),
            Ok((home, false)) => homes.push(home),
            Err(finding) => refusals.push((entry, finding)),
        }
    }
    // An object that has had a VM may have it on the site that did not answer.
    let has_had_vm = vm.has_finalizer(keys::VM_FINALIZER)
        || vm.status.as_ref().is_some_and(|it| it.site.is_some());
    if has_had_vm && !refusals.is_empty() {
        return Err(combine(refusals));
    }
    let Some(blueprint) = blueprint else { return homes.pop().ok_or_else(|| combine(refusals)) };

    let asks = homes
        .iter()
        .map(async |home| home.site.offer(&blueprint(home.entry)?).await.map_err(Finding::from));
    let (answers, mut offers) = (join_all(asks).await, Vec::new());
    for (home, answer) in homes.into_iter().zip(answers) {
        match answer {
            Ok(offer) => offers.push((home, offer)),
            Err(finding) => refusals.push((home.entry, finding)),
        }
    }
    match context.sites.choose(&owner, &Vec::from_iter(offers.iter().map(|(_, offer)| offer))) {
        Ok(best) => Ok(offers.swap_remove(best).0),
        Err(no_fits) => {
            refusals.extend(
                offers.iter().map(|(home, _)| home.entry).zip(no_fits.iter().map(Finding::from)),
            );
            Err(combine(refusals))
        }
    }
}

fn combine(refusals: Vec<(&NamedSite, Finding)>) -> Finding {
    let mut reasons = refusals.iter().map(|(_, finding)| finding.reason);
    let shared = reasons.next().filter(|first| reasons.all(|reason| reason == *first));
    let parts = refusals.iter().map(|(entry, it)| format!("Site {}: {}", entry.name, it.message));
    Finding::new(shared.unwrap_or(Reason::Unschedulable), Vec::from_iter(parts).join(". "))
}
