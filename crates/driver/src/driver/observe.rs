//! Reads what the planner needs to know.

use std::time::Duration;

use capve_proxmox::{Error, NodeName, Power, StorageConfig, StorageId};
use capve_site::{Site, intervals::POLL_INTERVAL, reader::Reading};
use capve_vm::{
    Binding, Claim, Desired, Goal, Identity, Observed, SeedFile, SeedForm, SeedState, Stage, Vm,
};
use tokio::time::Instant;

use super::{find::locate, history::History};
use crate::{
    address_search::unclaimed_address_conflict,
    search::{Found, search, search_likely, search_restored},
    volumes::spare_volumes,
};

/// How old the word on the site's identity and quorum may be where nothing is concluded from absence.
const SITE_STATUS_TTL: Duration = Duration::from_secs(30);

pub async fn observe(
    site: &Site,
    want: &Desired,
    history: &mut History,
) -> Result<Observed, capve_site::Error> {
    let claim = want.binding.claim();
    let new_vm = match &want.goal {
        Goal::Provision(new_vm) if claim.is_none_or(|claim| claim.stage == Stage::Claimed) => {
            Some(new_vm)
        }
        _ => None,
    };
    let mut site_status = site.reader.status(SITE_STATUS_TTL).await?;
    if !site_status.quorate || claim.is_some_and(|claim| claim.site != site_status.site) {
        site_status = site.reader.status(Duration::ZERO).await?;
    }
    let (mut seed, seed_files_gone) = seed_state(site, want, history).await?;
    let mut ha = None;
    if claim.is_some_and(|claim| claim.enrolled) {
        let max_age =
            history.ha_changed.map_or(POLL_INTERVAL, |at| at.elapsed().min(POLL_INTERVAL));
        ha = Some(site.reader.ha_view(max_age).await.map_err(|error| error.to_string()));
    }
    let mut address_conflict = None;
    if new_vm.is_some() {
        address_conflict = unclaimed_address_conflict(site, want, site_status.site).await?;
    }
    let unmade = new_vm.zip(claim.and_then(Claim::placement));
    let still_fits = async || match &unmade {
        Some((new_vm, place)) => {
            Ok(site.placer.still_fits(&site.request_for(new_vm).await?, place).await?)
        }
        None => Ok::<_, capve_site::Error>(true),
    };
    let reading = match &want.goal {
        Goal::Provision(_) if history.trusts_vm_to_be_off() => Reading::Config,
        Goal::Provision(_) | Goal::Maintain { .. } if want.is_kept_in_sync() => {
            Reading::WithPending
        }
        _ => Reading::WithPower,
    };
    let is_free = unmade.is_some() && history.trusts_vmid_to_be_free() && still_fits().await?;
    // A VM that is ours is read last, so that no other call comes between that and a write to it.
    let Found { mut vm, lookalikes, unread } = match claim {
        Some(_) if is_free => Found::default(),
        Some(claim) if history.is_destroyed && site.client.is_vmid_free(claim.vmid).await? => {
            Found::default()
        }
        Some(claim) => Found {
            vm: locate(site, claim, history.node.take(), reading).await?,
            ..Found::default()
        },
        None => search(site, want, site_status.site, history.search_start(want)).await?,
    };
    if !is_free {
        history.untouched = history.untouched.filter(|_| vm.is_none()).map(|_| Instant::now());
    }
    if reading != Reading::Config {
        history.off = vm.as_ref().filter(|vm| vm.power == Power::Stopped).map(|_| Instant::now());
    }
    let is_running = vm.as_ref().is_some_and(|vm| vm.power == Power::Running);
    history.running = is_running.then(|| history.running.unwrap_or_else(Instant::now));
    let has_booted = history.has_booted();
    let mut is_retiring = claim.is_some_and(|claim| want.goal.retires_seed(claim, has_booted));
    let mut seed_disk_storage = None;
    if let (Some(seed), Some(vm), true) = (claim.and_then(|it| it.seed.as_ref()), &vm, is_retiring)
        && !(seed.removable || want.seed_removable || seed.form == SeedForm::Disk)
    {
        seed_disk_storage = site.placer.seed_disk_storage(&vm.node, &seed.storage).await?;
        is_retiring = seed_disk_storage.is_some();
    }
    if let Some((claim, user)) = claim.zip(vm.as_ref())
        && needs_snippets(claim, user)
        && !(is_retiring || want.is_deleting())
    {
        let node = user.node.clone();
        // If the listing fails, so will the upload, and that says why with the VM still in sight.
        let are_listed = site.snippets.are_listed(&node, &claim.seed_volumes()).await == Ok(true);
        seed = match (are_listed, &want.goal) {
            (false, _) => SeedState::Unknown,
            // Those may be of an earlier spec.
            (true, Goal::Provision(_)) if claim.seed_form() == Some(SeedForm::Snippets) => seed,
            (true, _) => SeedState::Stored,
        };
        vm = locate(site, claim, Some(node), reading).await?;
    }
    let mut spare = Vec::new();
    if let (Some(claim), Some(doomed), true) = (claim, &vm, want.is_deleting())
        && want.identify(claim, &doomed.config) == Identity::Ours
    {
        spare = spare_volumes(site, claim, doomed, history.search_start(want)).await?;
        if !spare.is_empty() {
            vm = locate(site, claim, Some(doomed.node.clone()), reading).await?;
        }
    }
    history.node = vm.as_ref().map(|vm| vm.node.clone());

    let placement_holds = is_free || vm.is_some() || still_fits().await?;
    let origin =
        unmade.as_ref().filter(|_| vm.is_none()).and_then(|(of, _)| history.origin_for(of));
    let concludes_absence = match (&vm, claim) {
        (Some(vm), Some(claim)) => want.identify(claim, &vm.config) == Identity::Stranger,
        (Some(_), None) => false,
        (None, _) => new_vm.is_none() || !placement_holds,
    };
    let mut made_elsewhere = None;
    // A claim that this driver did not make may be from a backup, and have moved on since.
    if let Some(claim) = claim.filter(|it| it.stage == Stage::Claimed && history.placed.is_none())
        && (vm.is_none() || concludes_absence)
    {
        let found = search_likely(site, want, site_status.site, POLL_INTERVAL).await?.vm;
        let is_it =
            |vm: &Vm| vm.vmid != claim.vmid && Identity::uuid_of(&vm.config) == Some(claim.uuid);
        made_elsewhere = found.filter(is_it).map(|vm| (vm.vmid, vm.node));
    }
    let mut restored = Vec::new();
    if concludes_absence {
        site_status = site.reader.status(Duration::ZERO).await?;
        if let Some(claim) = claim.filter(|it| it.stage > Stage::Claimed && !want.is_deleting()) {
            restored = search_restored(site, want, claim, history.search_start(want)).await?;
        }
    } else if claim.is_some() && !want.is_deleting() {
        history.search = None;
    }
    if vm.as_ref().is_some_and(|vm| vm.power == Power::Running && vm.pending.is_empty()) {
        history.has_restarted = false;
    }
    let claimant = match want.binding {
        Binding::Adoptee { vmid, .. } => {
            site.shared.reservations.other_holder(site_status.site, vmid, &want.owner)
        }
        _ => None,
    };
    Ok(Observed {
        claimant,
        has_restarted: history.has_restarted,
        has_failed_to_correct: history.has_failed_to_correct,
        vm,
        site_status,
        seed,
        seed_files_gone,
        has_booted,
        seed_disk_storage,
        lookalikes,
        unread,
        restored,
        made_elsewhere,
        address_conflict,
        spare_volumes: spare,
        origin,
        is_clone_configured: history.is_clone_configured,
        has_unconfirmed_write: history.unconfirmed.holds_claim(),
        has_write_in_flight: history.unconfirmed.is_in_flight(),
        placement_holds,
        ha,
        root: site.reader.is_root(),
    })
}

/// Whether the VM's next start depends on snippets.
fn needs_snippets(claim: &Claim, vm: &Vm) -> bool {
    claim.seed_form().is_some_and(SeedForm::is_snippet)
        && claim.stage > Stage::Claimed
        && claim.is_seed_attached(&vm.config)
}

/// What is known of the seed as a whole, and which of its files are gone.
async fn seed_state(
    site: &Site,
    want: &Desired,
    history: &History,
) -> Result<(SeedState, Vec<SeedFile>), Error> {
    let known = match (history.seed, &want.goal) {
        (Some(SeedState::Stored), Goal::Provision(new_vm))
            if history.seed_of.as_ref() != Some(new_vm) =>
        {
            SeedState::Unknown
        }
        (known, _) => known.unwrap_or(SeedState::Unknown),
    };
    let Some(claim @ Claim { seed: Some(seed), .. }) = want.binding.claim() else {
        return Ok((known, Vec::new()));
    };
    let mut lost_nodes = Vec::new();
    for node in claim.seed_nodes() {
        lost_nodes.extend(has_lost(site, node, &seed.storage).await?.then_some(node));
    }
    let (lost, others): (Vec<_>, Vec<_>) =
        claim.seed_files().into_iter().partition(|file| lost_nodes.contains(&&file.node));
    let state = if others.is_empty() { SeedState::Absent } else { known };
    Ok((state, [lost, history.seed_files_gone.clone()].concat()))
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
