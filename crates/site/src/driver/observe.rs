//! Reads what the planner needs to know.

use std::time::Duration;

use capve_proxmox::{
    Error, Fingerprint, GuestEntry, NodeName, Power, StorageConfig, StorageId, VmConfig, VmId,
};
use capve_vm::{
    Claim, Desired, Goal, Identity, Observed, Owner, Record, SeedFile, SeedForm, SeedState, Stage,
    Vm,
};

use tokio::time::Instant;

use super::memory::Memory;
use crate::{Site, inventory::Inventory, watch::POLL_INTERVAL};

/// How old the word on the site's identity and quorum may be where nothing is concluded from absence.
const STANDING_LIFE: Duration = Duration::from_secs(30);

pub async fn observe(
    site: &Site,
    want: &Desired,
    memory: &mut Memory,
) -> Result<Observed, crate::Error> {
    let claim = want.record.claim();
    let blueprint = match &want.goal {
        Goal::Provision(blueprint) if claim.is_none_or(|claim| claim.stage == Stage::Claimed) => {
            Some(blueprint)
        }
        _ => None,
    };
    let mut standing = site.standing(STANDING_LIFE).await?;
    if !standing.quorate || claim.is_some_and(|claim| claim.site != standing.site) {
        standing = site.standing(Duration::ZERO).await?;
    }
    let (mut seed, seed_files_gone) = seed_state(site, want, memory).await?;
    let mut ha = None;
    if claim.is_some_and(|claim| claim.enrolled) {
        let max_age = memory.ha_changed.map_or(POLL_INTERVAL, |at| at.elapsed().min(POLL_INTERVAL));
        ha = Some(site.ha_view(max_age).await.map_err(|error| error.to_string()));
    }
    let unmade = blueprint.zip(claim.and_then(Claim::placement));
    let upholds = async || match &unmade {
        Some((blueprint, place)) => {
            Ok(site.upholds(&site.request_for(blueprint).await?, place).await?)
        }
        None => Ok::<_, crate::Error>(true),
    };
    let is_off = matches!(want.goal, Goal::Provision(_)) && memory.trusts_vm_to_be_off();
    let is_free = unmade.is_some() && memory.trusts_vmid_to_be_free() && upholds().await?;
    // A VM that is ours is read last, so that no other call comes between that and a write to it.
    let (mut vm, lookalikes) = match claim {
        Some(_) if is_free => (None, Vec::new()),
        Some(claim) => (locate(site, claim, memory.node.take(), is_off).await?, Vec::new()),
        None => search(site, want, standing.site).await?,
    };
    if !is_free {
        memory.untouched = memory.untouched.filter(|_| vm.is_none()).map(|_| Instant::now());
    }
    if !is_off {
        memory.off = vm.as_ref().filter(|vm| vm.power == Power::Stopped).map(|_| Instant::now());
    }
    if let Some((claim, user)) = claim.zip(vm.as_ref())
        && needs_snippets(want, claim, user)
    {
        let node = user.node.clone();
        // If the listing fails, so will the upload, and that says why with the VM still in sight.
        let are_listed = site.lists_snippets(&node, &claim.seed_volumes()).await == Ok(true);
        seed = match (are_listed, &want.goal) {
            (false, _) => SeedState::Unknown,
            // Those may be of an earlier spec.
            (true, Goal::Provision(_)) if claim.seed_form() == Some(SeedForm::Snippets) => seed,
            (true, _) => SeedState::Stored,
        };
        vm = locate(site, claim, Some(node), is_off).await?;
    }
    memory.node = vm.as_ref().map(|vm| vm.node.clone());

    let placement_holds = is_free || vm.is_some() || upholds().await?;
    let origin = unmade.as_ref().filter(|_| vm.is_none()).and_then(|(of, _)| memory.origin_for(of));
    let concludes_absence = match (&vm, claim) {
        (Some(vm), Some(claim)) => {
            Identity::of(&vm.config, &want.owner, claim.uuid) == Identity::Stranger
        }
        (Some(_), None) => false,
        (None, _) => blueprint.is_none() || !placement_holds,
    };
    if concludes_absence {
        standing = site.standing(Duration::ZERO).await?;
    }
    Ok(Observed {
        vm,
        standing,
        seed,
        seed_files_gone,
        lookalikes,
        origin,
        is_fitted: memory.is_fitted,
        in_doubt: memory.doubt.holds_claim(),
        in_flight: memory.doubt.is_in_flight(),
        placement_holds,
        ha,
        root: site.client.credentials().is_root(),
    })
}

/// Whether the VM's next start depends on snippets.
fn needs_snippets(want: &Desired, claim: &Claim, vm: &Vm) -> bool {
    claim.seed_form() != Some(SeedForm::Iso)
        && claim.stage > Stage::Claimed
        && claim.is_seed_attached(&vm.config)
        && !(matches!(want.goal, Goal::Delete(_)) || want.goal.retires_seed(claim))
}

/// What is known of the seed as a whole, and which of its files are gone.
async fn seed_state(
    site: &Site,
    want: &Desired,
    memory: &Memory,
) -> Result<(SeedState, Vec<SeedFile>), Error> {
    let known = match (memory.seed, &want.goal) {
        (Some(SeedState::Stored), Goal::Provision(blueprint))
            if memory.seed_of.as_ref() != Some(blueprint) =>
        {
            SeedState::Unknown
        }
        (known, _) => known.unwrap_or(SeedState::Unknown),
    };
    let Some(claim @ Claim { seed: Some(seed), .. }) = want.record.claim() else {
        return Ok((known, Vec::new()));
    };
    let mut lost_nodes = Vec::new();
    for node in claim.seed_nodes() {
        lost_nodes.extend(has_lost(site, node, &seed.storage).await?.then_some(node));
    }
    let (lost, others): (Vec<_>, Vec<_>) =
        claim.seed_files().into_iter().partition(|file| lost_nodes.contains(&&file.node));
    let state = if others.is_empty() { SeedState::Absent } else { known };
    Ok((state, [lost, memory.seed_files_gone.clone()].concat()))
}

/// Whether what was put on `storage` through `node` is out of Proxmox's reach for good.
async fn has_lost(site: &Site, node: &NodeName, storage: &StorageId) -> Result<bool, Error> {
    let inventory = site.inventory(STANDING_LIFE).await?;
    // Every node is listed, online or not. One that has left the cluster has taken its files along.
    if inventory.nodes.iter().all(|listed| listed.node != *node) {
        return Ok(!inventory.is_shared(storage));
    }
    // A storage is also unlisted while it is disabled, or the credentials may not see it.
    let is_listed = inventory.storages.iter().any(|is| is.node == *node && is.storage == *storage);
    let is_absent = |config: Option<StorageConfig>| config.is_none_or(|config| !config.is_on(node));
    Ok(!is_listed && site.client.storage_config(storage).await.is_ok_and(is_absent))
}

/// Whatever has the claimed VMID, on any node. No error text is taken to mean that nothing has.
async fn locate(
    site: &Site,
    claim: &Claim,
    last_node: Option<NodeName>,
    is_off: bool,
) -> Result<Option<Vm>, Error> {
    let vmid = claim.vmid;
    let likely_node = match last_node {
        Some(node) => Some(node),
        None => site.inventory(POLL_INTERVAL).await?.vms.get(&vmid).map(|vm| vm.node.clone()),
    };
    let mut first_try = None;
    if let Some(node) = likely_node {
        let off = |config| Vm { vmid, node: node.clone(), power: Power::Stopped, config };
        let read = match is_off {
            true => site.client.vm_config(&node, vmid).await.map(off),
            false => site.read_vm(&node, vmid).await,
        };
        match read {
            Ok(vm) => return Ok(Some(vm)),
            Err(error) => first_try = Some((node, error)),
        }
    }
    if site.client.is_vmid_free(vmid).await? {
        return Ok(None);
    }
    let inventory = site.inventory(Duration::ZERO).await?;
    if let Some(container) = inventory.containers.get(&vmid) {
        return Ok(Some(Vm {
            vmid,
            node: container.node.clone(),
            config: VmConfig::default(),
            power: Power::Stopped,
        }));
    }
    let node = inventory.vms.get(&vmid).map_or(&claim.node, |vm| &vm.node);
    match first_try {
        Some((tried, error)) if tried == *node => Err(error),
        _ => site.read_vm(node, vmid).await.map(Some),
    }
}

/// The VM of an owner that has no claim: the one with its UUID, or else with its name and stamp.
/// Any others that match as well come second.
async fn search(
    site: &Site,
    want: &Desired,
    site_id: Fingerprint,
) -> Result<(Option<Vm>, Vec<VmId>), Error> {
    let uuid = if let Record::Uuid(uuid) = want.record { Some(uuid) } else { None };
    let is_sought = |config: &VmConfig| match uuid {
        Some(uuid) => Identity::uuid_of(config) == Some(uuid),
        None => Owner::stamped_on(config) == Some(&want.owner.to_string()),
    };
    let inventory =
        site.inventory(if uuid.is_some() { Duration::ZERO } else { POLL_INTERVAL }).await?;
    let abandoned = site.commons.books.abandoned_vmids(site_id);
    let is_listed = |vm: &&GuestEntry| !abandoned.contains(&vm.vmid);
    let has_name = |vm: &&GuestEntry| vm.name.as_ref() == Some(&want.owner.name);
    let named = inventory.vms_named(Some(&want.owner.name)).take_while(has_name);
    let (mut named, mut others) = (Vec::from_iter(named.filter(is_listed)), Vec::new());
    if uuid.is_some() {
        others.extend(inventory.vms.values().filter(|vm| is_listed(vm) && !has_name(vm)));
    } else {
        let unsampled = Vec::from_iter(inventory.vms_named(None).filter(is_listed));
        named.extend(unsampled_matches(site, &inventory, &unsampled, site_id, is_sought).await?);
    }

    let mut unread = None;
    for candidates in [named, others] {
        let mut found = Vec::new();
        for candidate in candidates {
            match site.config_unless_gone(candidate).await {
                Ok(config) => found.extend(config.filter(is_sought).map(|_| candidate)),
                Err(error) => unread = Some(error),
            }
        }
        if let [first, lookalikes @ ..] = &found[..] {
            return Ok((
                Some(site.read_vm(&first.node, first.vmid).await?),
                lookalikes.iter().map(|vm| vm.vmid).collect(),
            ));
        }
    }
    if uuid.is_some() && !site.permissions().await?.allows("/vms/any", "VM.Audit") {
        return Err(Error::Forbidden("searching for the VM needs VM.Audit on /vms".to_owned()));
    }
    unread.map_or(Ok((None, Vec::new())), Err)
}

/// A VM is listed with no name until Proxmox has sampled it. Those that no one has claimed are read,
/// as far as their nodes answer: one that is down must not keep every new machine waiting.
async fn unsampled_matches<'a>(
    site: &Site,
    inventory: &Inventory,
    vms: &[&'a GuestEntry],
    site_id: Fingerprint,
    is_sought: impl Fn(&VmConfig) -> bool,
) -> Result<Vec<&'a GuestEntry>, Error> {
    let mut matches = Vec::new();
    for vm in vms.iter().filter(|vm| inventory.is_online(&vm.node)) {
        if site.commons.books.with(site_id, |book| book.ledger().holds(vm.vmid)) {
            continue;
        }
        let read = site.config_unless_gone(vm);
        let config = site.silent_nodes.unless_silent(&vm.node, read).await?;
        matches.extend(config.flatten().filter(&is_sought).map(|_| *vm));
    }
    Ok(matches)
}
