//! Looks for this installation's VMs, seeds and disks that no object names, as when someone has
//! removed a finalizer. They are reported, and never touched.

use std::{
    collections::{BTreeSet, HashMap},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use capve_api::conditions::Reason;
use capve_diagnosis::ConditionDetail;
use capve_proxmox::Fingerprint;
use capve_runtime::Cache;
use capve_site::{Site, Unclaimed, unclaimed};
use capve_vm::{Claim, is_made_by, uuid_for, uuid_of_provider_id};
use futures::{Stream, StreamExt, future::ready, stream};
use kube::ResourceExt;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use crate::{
    Context, abandoned,
    claim::{self, OwnerKind},
    moves::{self, Moves},
    orphan_list::describe,
};

const FIRST_SWEEP: Duration = Duration::from_secs(300);
const INTERVAL: Duration = Duration::from_secs(6 * 3600);
/// The pause between sweeps while there are orphans, so that the report ends soon after they have
/// been dealt with.
const SHORT_INTERVAL: Duration = Duration::from_secs(600);
/// Long enough for what was being made or destroyed to be there or gone, and for the caches to say so.
const CONFIRMATION_DELAY: Duration = Duration::from_secs(60);
/// The claim of each object that goes, and whether it is being moved.
fn departures<K: OwnerKind>(cache: &Cache<K>) -> impl Stream<Item = (Claim, bool)> + use<K> {
    cache.changes().filter_map(|change| {
        let claim = claim::stored(&*change.object).ok().flatten().filter(|_| change.removed);
        ready(claim.map(|claim| (claim, change.object.is_moving())))
    })
}

/// Sweeps now and then, and when an object has gone and left its VM. It never ends.
pub async fn watch(context: &Context) {
    let gone = stream::select(departures(&context.proxmox_machines), departures(&context.vms));
    let mut gone = pin!(gone.ready_chunks(1 << 16));
    let mut due = Instant::now() + FIRST_SWEEP;
    let mut unsaved = Moves::new();
    let mut departed = Vec::new();
    let mut check = None::<Instant>;
    loop {
        tokio::select! {
            Some(batch) = gone.next() => for (claim, is_moving) in batch {
                if is_moving {
                    unsaved.insert(claim.uuid, false);
                } else {
                    departed.push(claim.vmid);
                }
                check.get_or_insert(Instant::now() + CONFIRMATION_DELAY);
            },
            () = sleep_until(check.map_or(due, |check| check.min(due))) => {
                check = None;
                let mut is_due = due <= Instant::now();
                for site in context.sites.in_use() {
                    is_due = is_due || (!departed.is_empty() && site.reader.lists_any(&departed).await == Ok(true));
                }
                departed.clear();
                if is_due {
                    due = Instant::now() + sweep(context, &unsaved).await;
                }
            }
        }
        if !unsaved.is_empty() {
            match moves::add(context, &unsaved).await {
                Ok(()) => unsaved.clear(),
                Err(error) => {
                    tracing::warn!(%error, "cannot note which VMs have moved away; retrying");
                    check.get_or_insert(Instant::now() + CONFIRMATION_DELAY);
                }
            }
        }
    }
}

/// Returns how long until the next. `unsaved` are the moves that could not be stored yet.
async fn sweep(context: &Context, unsaved: &Moves) -> Duration {
    let mut sites: HashMap<_, Vec<Arc<Site>>> = HashMap::new();
    for site in context.sites.in_use() {
        if let Ok(identity) = site.reader.identity().await {
            sites.entry(identity).or_default().push(site);
        }
    }
    let mut found = HashMap::new();
    let mut is_whole = true;
    for (identity, ways) in sites {
        let mut orphans = None;
        for site in ways {
            match confirmed_orphans(context, &site, identity, unsaved).await {
                Ok(confirmed) => {
                    orphans = Some(confirmed);
                    break;
                }
                Err(detail) => tracing::warn!("cannot look for orphans: {}", detail.message),
            }
        }
        is_whole &= orphans.is_some();
        let earlier = context.orphans.of_site(identity);
        for orphan in
            orphans.iter().flatten().filter(|it| !earlier.iter().flatten().any(|old| old == *it))
        {
            tracing::warn!(reason = %Reason::OrphansFound, "no object names {}", describe(orphan));
        }
        found.extend(orphans.or(earlier).map(|orphans| (identity, orphans)));
    }
    let is_clean = is_whole && !found.is_empty() && found.values().all(Vec::is_empty);
    context.orphans.replace(found);
    if is_clean { INTERVAL } else { SHORT_INTERVAL }
}

/// What two looks at a site, some time apart, both show.
async fn confirmed_orphans(
    context: &Context,
    site: &Site,
    identity: Fingerprint,
    unsaved: &Moves,
) -> Result<Vec<Unclaimed>, ConditionDetail> {
    let mut orphans = look(context, site, identity, unsaved).await?;
    if !orphans.is_empty() {
        sleep(CONFIRMATION_DELAY).await;
        let again = look(context, site, identity, unsaved).await?;
        orphans.retain(|orphan| again.contains(orphan));
    }
    Ok(orphans)
}

async fn look(
    context: &Context,
    site: &Site,
    identity: Fingerprint,
    unsaved: &Moves,
) -> Result<Vec<Unclaimed>, ConditionDetail> {
    let installation = &context.scope.installation;
    let (known, claims) = known_vms(context);
    let mut moves = moves::read(context).await?;
    moves.extend(unsaved);
    let is_ours = |uuid, is_marked_ours| moves.get(&uuid).copied().unwrap_or(is_marked_ours);
    let arrivals =
        claims.iter().filter(|claim| !is_ours(claim.uuid, claim.installation == *installation));
    let arrivals = Moves::from_iter(arrivals.map(|claim| (claim.uuid, true)));
    if !arrivals.is_empty() {
        moves::add(context, &arrivals).await?;
    }

    let mut found = unclaimed(&site.reader, context.sites.reservations(), identity, &known)
        .await
        .map_err(|error| ConditionDetail::from(&error))?;
    found.retain(|item| match item {
        Unclaimed::Vm { line, .. } => {
            let is_marked_ours = line.installation.as_ref() == Some(installation);
            line.uuid.is_some_and(|uuid| is_ours(uuid, is_marked_ours))
        }
        Unclaimed::Seed { uuid, .. } => is_ours(*uuid, is_made_by(installation, *uuid)),
        Unclaimed::Disk(_) => true,
    });
    Ok(found)
}

/// The UUID of every VM that some object names or would find, and the objects' claims.
fn known_vms(context: &Context) -> (BTreeSet<Uuid>, Vec<Claim>) {
    let mut uuids = BTreeSet::new();
    let mut claims = Vec::new();
    let mut uids = Vec::new();
    let mut records = Vec::new();
    for machine in context.proxmox_machines.store.state() {
        uuids.extend(machine.spec.provider_id.iter().flat_map(|id| uuid_of_provider_id(id)));
        claims.extend(claim::stored(&*machine).ok().flatten());
        uids.extend(machine.uid());
    }
    for vm in context.vms.store.state() {
        claims.extend(claim::stored(&*vm).ok().flatten());
        records.extend(abandoned::read(&*vm));
        uids.extend(vm.uid());
    }
    for cluster in context.proxmox_clusters.store.state() {
        records.extend(abandoned::read(&*cluster));
    }
    uuids.extend(records.iter().flatten().map(|record| record.claim.uuid));
    uuids.extend(claims.iter().map(|claim| claim.uuid));
    uuids.extend(uids.iter().map(|uid| uuid_for(&context.scope.installation, uid)));
    // One in an older format is about to become this installation's.
    claims.retain(|claim| !claim.installation.is_empty());
    (uuids, claims)
}
