//! Reads what the planner needs to know.

use std::{cmp::Reverse, time::Duration};

use capve_proxmox::{
    Error, NodeName, Power, StorageConfig, StorageId, TaskEntry, TaskFilter, TaskOutcome, VmId,
};
use capve_site::{Site, intervals::POLL_INTERVAL, reader::Reading};
use capve_vm::{
    AbsenceCheck, Assumption, Binding, Claim, Desired, Evidence, Goal, HiddenGuest, History,
    Identity, NewVm, Observed, PastTask, SeedFile, SeedForm, SeedState, Stage, Vm,
};

use super::{
    find::{Located, locate},
    node_failures::NodeFailures,
    requests::Requests,
};
use crate::{
    address_search::unclaimed_address_conflict,
    search::{Found, hidden_candidate, search, search_likely, search_restored},
    volumes::spare_volumes,
};

/// How old the word on the site's identity and quorum may be where nothing is concluded from absence.
const SITE_STATUS_TTL: Duration = Duration::from_secs(90);

/// How old the site's status may be once our own destroy has succeeded. Deletions then share a read.
const DESTROYED_STATUS_TTL: Duration = Duration::from_secs(2);

/// Reads the owner's VM and all that bears on it. With an `assumption`, the read that it stands
/// for may be left out.
pub async fn observe(
    site: &Site,
    want: &Desired,
    requests: &mut Requests,
    failures: &NodeFailures,
    assumption: Option<Assumption>,
) -> Result<(Evidence, History), capve_site::Error> {
    let claim = want.binding.claim();
    let mut site_status = site.reader.status(SITE_STATUS_TTL).await?;
    if !site_status.quorate || claim.is_some_and(|claim| claim.site != site_status.site) {
        site_status = site.reader.status(Duration::ZERO).await?;
    }
    let mut seen = Observed::of_site(site_status, site.reader.is_root());
    let lost_files = lost_seed_files(site, claim).await?;
    if claim.is_some_and(|claim| claim.enrolled) {
        let max_age =
            requests.ha_changed.map_or(POLL_INTERVAL, |at| at.elapsed().min(POLL_INTERVAL));
        seen.ha = Some(
            site.reader
                .ha_view(max_age, &site.placer.node_states())
                .await
                .map_err(|error| error.to_string()),
        );
    }
    if unmade_vm(want).is_some() {
        seen.address_conflict = unclaimed_address_conflict(site, want, site_status.site).await?;
    }
    if let Binding::Adoptee { vmid, .. } = want.binding {
        seen.claimant = site.shared.reservations.other_holder(site_status.site, vmid, &want.owner);
    }

    if let (Some(claim), Some(new_vm)) = (claim, want.goal.new_vm())
        && failures.is_failing(&site.placer.node_states())
    {
        let mut request = site.request_for(new_vm).await?;
        request.avoided_nodes = failures.nodes().collect();
        if site.placer.sound_node_for(request).await.is_ok() {
            seen.relocation = Some(past_tasks(site, &claim.node, claim.vmid).await?);
        }
    }

    let assumption = match assumption {
        _ if seen.relocation.is_some() => None,
        Some(Assumption::VmidIsFree)
            if unmade_vm(want).is_some() && placement_holds(site, want).await? =>
        {
            assumption
        }
        Some(Assumption::VmIsOff) if want.goal.new_vm().is_some() => assumption,
        Some(Assumption::VmRuns) if only_removes_seed(want) => assumption,
        _ => None,
    };
    let reading = match assumption {
        Some(Assumption::VmIsOff) => Reading::Config(Power::Stopped),
        Some(Assumption::VmRuns) => Reading::Config(Power::Running),
        _ if want.is_kept_in_sync() => Reading::WithPending,
        _ => Reading::WithPower,
    };
    // A VM that is ours is read last, so that no other call comes between that and a write to it.
    match claim {
        Some(_) if assumption == Some(Assumption::VmidIsFree) => {}
        Some(claim) if requests.is_destroyed && site.client.is_vmid_free(claim.vmid).await? => {}
        Some(claim) => {
            let located = locate(site, claim, requests.node.take(), reading).await?;
            (seen.vm, seen.hidden) = describe(site, want, claim, located).await?;
        }
        None => {
            let found = search(site, want, site_status.site, requests.search_start(want)).await?;
            Found { vm: seen.vm, lookalikes: seen.lookalikes, unread: seen.unread } = found;
            if seen.vm.is_none() {
                let vmid = hidden_candidate(site, want, site_status.site).await?;
                seen.hidden = vmid.map(|vmid| HiddenGuest { vmid, tasks: Vec::new() });
            }
        }
    }
    requests.note_read(seen.vm.as_ref(), assumption);
    requests.node.take_if(|_| seen.hidden.is_some());

    let granted_quota = site.shared.reservations.sizes.granted(&want.owner, site_status.site);
    let mut history = requests.history(want, granted_quota);
    if claim.is_some_and(|claim| claim.seed.is_some() && claim.seed_files() == lost_files) {
        history.seed = SeedState::Absent;
    }
    history.seed_files_gone.extend(lost_files);
    if let Some(claim) = claim
        && seen.hidden.is_none()
        && let Some(vm) = seen.vm.take()
    {
        let mut has_made_calls =
            look_at_seed(site, want, claim, &vm, &mut seen, &mut history).await?;
        if want.is_deleting() && want.identify(claim, &vm.config) == Identity::Ours {
            seen.spare_volumes =
                spare_volumes(site, claim, &vm, requests.search_start(want)).await?;
            has_made_calls |= !seen.spare_volumes.is_empty();
        }
        let located = match has_made_calls {
            true => locate(site, claim, Some(vm.node), reading).await?,
            false => Located::Seen(vm),
        };
        (seen.vm, seen.hidden) = describe(site, want, claim, located).await?;
    }
    if seen.vm.is_none() && assumption != Some(Assumption::VmidIsFree) {
        seen.placement_holds = placement_holds(site, want).await?;
    }
    let evidence = match assumption {
        Some(assumption) => Evidence::Assumed(seen, vec![assumption]),
        None => Evidence::Read(seen),
    };
    Ok((evidence, history))
}

/// Whether all that is to be done is to remove the seed of a guest that has joined.
fn only_removes_seed(want: &Desired) -> bool {
    let Some(claim) = want.binding.claim() else { return false };
    matches!(want.goal, Goal::Maintain { ha: None, spec: None, .. })
        && want.goal.retires_seed(claim, false)
        && !claim.enrolled
        && want.migration.is_none()
}

/// What the planner is told of the guest on the claimed VMID.
async fn describe(
    site: &Site,
    want: &Desired,
    claim: &Claim,
    located: Located,
) -> Result<(Option<Vm>, Option<HiddenGuest>), Error> {
    match located {
        Located::Nothing => Ok((None, None)),
        Located::Seen(vm) => Ok((Some(vm), None)),
        Located::Hidden => {
            let mut guest = HiddenGuest { vmid: claim.vmid, tasks: Vec::new() };
            // Only a claim that could move or go is worth a call to every node.
            if (claim.stage == Stage::Claimed || want.is_deleting())
                && let (tasks, true) =
                    site.reader.tasks_of_all_nodes(TaskFilter::On(claim.vmid)).await?
            {
                guest.tasks = newest_first(site, tasks);
            }
            Ok((Some(Vm::unreadable(claim.vmid, claim.node.clone())), Some(guest)))
        }
    }
}

/// Adds to `seen` what the planner needs before it takes the VM to be gone.
pub async fn check_absence(
    site: &Site,
    want: &Desired,
    requests: &mut Requests,
    seen: &mut Observed,
) -> Result<(), Error> {
    let mut absence = AbsenceCheck::default();
    let claim = want.binding.claim();
    // A claim that this driver did not make may be from a backup, and have moved on since.
    if let Some(claim) = claim.filter(|it| it.stage == Stage::Claimed && !requests.is_own_claim) {
        let found = search_likely(site, want, seen.site_status.site, POLL_INTERVAL).await?.vm;
        let is_it =
            |vm: &Vm| vm.vmid != claim.vmid && Identity::uuid_of(&vm.config) == Some(claim.uuid);
        absence.made_elsewhere = found.filter(is_it).map(|vm| (vm.vmid, vm.node));
    }
    let max_age = if requests.is_destroyed { DESTROYED_STATUS_TTL } else { Duration::ZERO };
    seen.site_status = site.reader.status(max_age).await?;
    if let Some(claim) = claim.filter(|it| it.stage > Stage::Claimed && !want.is_deleting()) {
        absence.restored = search_restored(site, want, claim, requests.search_start(want)).await?;
    }
    seen.absence = Some(absence);
    Ok(())
}

/// The tasks that `node` has run on `vmid`, newest first.
pub async fn past_tasks(site: &Site, node: &NodeName, vmid: VmId) -> Result<Vec<PastTask>, Error> {
    Ok(newest_first(site, site.client.tasks(node, TaskFilter::On(vmid)).await?))
}

fn newest_first(site: &Site, mut tasks: Vec<TaskEntry>) -> Vec<PastTask> {
    tasks.sort_by_key(|task| Reverse(task.upid.started));
    let past = tasks.into_iter().map(|task| PastTask {
        has_failed: matches!(task.outcome(), Some(TaskOutcome::Failed(_))),
        is_ours: task.upid.is_by(site.reader.caller()),
        kind: task.upid.kind,
    });
    past.collect()
}

/// The VM to make, if it may still be made.
fn unmade_vm(want: &Desired) -> Option<&NewVm> {
    let is_unborn = want.binding.claim().is_none_or(|claim| claim.stage == Stage::Claimed);
    want.goal.new_vm().filter(|_| is_unborn)
}

/// Whether the claimed place still suits a VM that is not made yet.
async fn placement_holds(site: &Site, want: &Desired) -> Result<bool, capve_site::Error> {
    let place = want.binding.claim().and_then(Claim::placement);
    let (Some(new_vm), Some(place)) = (unmade_vm(want), place) else { return Ok(true) };
    Ok(site.placer.still_fits(&site.request_for(new_vm).await?, &place).await?)
}

/// Finds the storage for a seed disk that is due, and checks the snippets that `vm` still needs.
/// Returns whether that took a call, so that the read of `vm` is no longer fresh.
async fn look_at_seed(
    site: &Site,
    want: &Desired,
    claim: &Claim,
    vm: &Vm,
    seen: &mut Observed,
    history: &mut History,
) -> Result<bool, capve_site::Error> {
    let Some(seed) = &claim.seed else { return Ok(false) };
    let mut is_retiring = want.goal.retires_seed(claim, history.has_booted);
    if is_retiring && !(seed.removable || want.seed_removable || seed.form == SeedForm::Disk) {
        seen.seed_disk_storage = site.placer.seed_disk_storage(&vm.node, &seed.storage).await?;
        is_retiring = seen.seed_disk_storage.is_some();
    }
    if is_retiring || want.is_deleting() || !needs_snippets(claim, vm) {
        return Ok(false);
    }
    // If the listing fails, so will the upload, and that says why with the VM still in sight.
    let are_listed = site.snippets.are_listed(&vm.node, &claim.seed_volumes()).await == Ok(true);
    let may_be_of_earlier_spec = want.goal.new_vm().is_some() && seed.form == SeedForm::Snippets;
    if !are_listed {
        history.seed = SeedState::Unknown;
    } else if !may_be_of_earlier_spec {
        history.seed = SeedState::Stored;
    }
    Ok(true)
}

/// Whether the VM's next start depends on snippets.
fn needs_snippets(claim: &Claim, vm: &Vm) -> bool {
    claim.seed_form().is_some_and(SeedForm::is_snippet)
        && claim.stage > Stage::Claimed
        && claim.is_seed_attached(&vm.config)
}

/// The files of the seed whose node or storage has been removed.
async fn lost_seed_files(site: &Site, claim: Option<&Claim>) -> Result<Vec<SeedFile>, Error> {
    let Some(claim @ Claim { seed: Some(seed), .. }) = claim else { return Ok(Vec::new()) };
    let mut lost_nodes = Vec::new();
    for node in claim.seed_nodes() {
        if has_lost(site, node, &seed.storage).await? {
            lost_nodes.push(node);
        }
    }
    let mut files = claim.seed_files();
    files.retain(|file| lost_nodes.contains(&&file.node));
    Ok(files)
}

/// Whether what was put on `storage` through `node` is out of Proxmox's reach for good.
async fn has_lost(site: &Site, node: &NodeName, storage: &StorageId) -> Result<bool, Error> {
    let inventory = site.reader.inventory(SITE_STATUS_TTL).await?;
    // Every node is listed, online or not. One that has left the cluster has taken its files along.
    if inventory.nodes.iter().all(|listed| listed.node != *node) {
        return Ok(!inventory.is_shared(storage));
    }
    // A storage is also unlisted while it is disabled, or the credentials may not see it.
    let is_listed = inventory.storages.iter().any(|is| is.node == *node && is.storage == *storage);
    let is_absent = |config: Option<StorageConfig>| config.is_none_or(|config| !config.is_on(node));
    Ok(!is_listed && site.client.storage_config(storage).await.is_ok_and(is_absent))
}
