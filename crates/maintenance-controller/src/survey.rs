//! One look at a site, and what follows from it for each VM that might move.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use capve_api::maintenance::{Guest, GuestState};
use capve_controller::{Context, migrations::FailureLog};
use capve_proxmox::{Error, GuestEntry, Power, VmId};
use capve_scheduler::{Footprint, MovableVm, NoFit, Rejection, Snapshot};
use capve_site::reader::Inventory;
use capve_vm::{Hindrance, IN_FLIGHT, Stage};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use crate::{
    inspection::{Findings, Inspection, Uninspected, inspect},
    owners::Owned,
    site_search::FoundSite,
};

/// How old a list of guests may be that decides on no move.
pub const INVENTORY_TTL: Duration = Duration::from_secs(2);
/// How long an inspection serves a plan, and how long it serves an order to migrate.
const INSPECTION_TTL: Duration = Duration::from_secs(60);
const FRESH: Duration = Duration::from_secs(10);
const INSPECTIONS_AT_ONCE: usize = 4;
/// A migration that fails may leave copies of its disks behind, so few are tried.
const TRIES_PER_TARGET: usize = 2;
const TRIES: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// What is remembered of one generation of a drain or a rebalance.
#[derive(Default)]
pub struct Run {
    generation: Option<i64>,
    began: Option<Instant>,
    inspections: HashMap<VmId, Inspection>,
    pub failures: FailureLog,
    /// Since when the set of a Machine that was replaced has been steady, though smaller.
    pub steady_since: Option<Instant>,
}

/// Why a VM is not moved just now.
#[derive(Clone)]
pub enum Hold {
    /// The cause is likely to pass.
    Passing(String),
    /// The VM cannot migrate. If it is a machine's, it could be replaced.
    Immobile(String),
    /// The VM is to be left as it is.
    Fixed(String),
    /// The VM is not this installation's.
    Stranger,
}

pub struct Survey {
    pub inventory: Arc<Inventory>,
    pub snapshot: Snapshot,
    pub footprints: HashMap<VmId, Footprint>,
}

impl Survey {
    pub async fn take(found: &FoundSite) -> Result<Self, Error> {
        // Each set of credentials sees only its own storages.
        let mut others = Vec::new();
        for site in &found.others {
            let inventory = site.reader.inventory(INVENTORY_TTL).await?;
            others
                .extend(site.placer.snapshot_for_moves(found.identity, &inventory).await?.0.nodes);
        }
        // A list from a moment ago could lack a new VM, and make its node look empty.
        let inventory = found.site.reader.inventory(Duration::ZERO).await?;
        let (mut snapshot, footprints) =
            found.site.placer.snapshot_for_moves(found.identity, &inventory).await?;
        for other in others {
            let Some(node) = snapshot.nodes.iter_mut().find(|it| it.name == other.name) else {
                continue;
            };
            for storage in other.storages {
                if node.storage(&storage.id).is_none() {
                    node.storages.push(storage);
                }
            }
        }
        Ok(Self { inventory, snapshot, footprints })
    }

    /// The status entry of a guest that stays.
    pub fn entry(&self, listed: &GuestEntry, owned: Option<&Owned>) -> Guest {
        let mut guest = Guest::default();
        guest.vm_id = listed.vmid.get();
        guest.name = listed.name.clone();
        guest.owner = owned.map(|owned| owned.claim.owner.to_string());
        guest.node = listed.node.to_string();
        // One that has not been sampled yet may run.
        guest.running = self.inventory.is_online(&listed.node)
            && !listed.template
            && listed.power() != Some(Power::Stopped);
        guest
    }
}

impl Hold {
    /// A VM for which no node was found. One may be restarting.
    pub fn of_no_fit(no_fit: &NoFit) -> Self {
        match no_fit {
            NoFit::Node(rejections) if rejections.is_empty() => {
                Self::Fixed("there is no other node".into())
            }
            NoFit::Node(rejections) if rejections.iter().any(|(_, why)| why.is_outage()) => {
                Self::Passing(no_fit.to_string())
            }
            _ => Self::Immobile(no_fit.to_string()),
        }
    }

    pub fn show_in(self, guest: &mut Guest) {
        (guest.state, guest.message) = match self {
            Self::Passing(why) => (GuestState::Waiting, Some(why)),
            Self::Immobile(why) | Self::Fixed(why) => (GuestState::Staying, Some(why)),
            Self::Stranger => {
                guest.owner = None;
                (
                    GuestState::Staying,
                    Some(
                        "it is not this installation's; migrate it or shut it down in Proxmox"
                            .into(),
                    ),
                )
            }
        };
    }
}

impl Run {
    /// Starts afresh after an edit, so that what has failed is tried again.
    pub fn follow_generation(&mut self, generation: Option<i64>) {
        if self.generation != generation {
            *self = Self { generation, began: Some(Instant::now()), ..Self::default() };
        }
    }

    /// Whether a request to make a VM, which was decided on before the cordon, could still land.
    pub fn is_recent(&self) -> bool {
        self.began.is_none_or(|began| began.elapsed() <= IN_FLIGHT)
    }

    pub fn findings(&self, vmid: VmId) -> Option<&Findings> {
        self.inspections.get(&vmid)?.result.as_ref().ok()
    }

    /// Whether the VM has been inspected where it is; and if it is about to be ordered, just now.
    pub fn has_inspected(&self, listed: &GuestEntry, for_order: bool) -> bool {
        self.inspections.get(&listed.vmid).is_some_and(|it| {
            // What could not be read is soon tried again.
            let is_whole =
                it.result.as_ref().is_ok_and(|it| it.mobility.targets.values().all(Result::is_ok));
            let max_age = if for_order || !is_whole { FRESH } else { INSPECTION_TTL };
            it.node == listed.node && it.at.elapsed() < max_age
        })
    }

    pub async fn inspect(&mut self, context: &Context, vms: Vec<(GuestEntry, Owned)>) {
        let inspections = stream::iter(vms).map(|(listed, owned)| async move {
            (listed.vmid, inspect(context, &owned, &listed.node).await)
        });
        self.inspections
            .extend(inspections.buffered(INSPECTIONS_AT_ONCE).collect::<Vec<_>>().await);
    }

    /// What holds the VM, as far as that shows with no inspection.
    pub fn check_listing(
        &self,
        context: &Context,
        survey: &Survey,
        listed: &GuestEntry,
        owned: &Owned,
    ) -> Result<(), Hold> {
        let passing = |why: &str| Err(Hold::Passing(why.to_owned()));
        if owned.is_paused(context) {
            return Err(Hold::Fixed("its object or its Cluster is paused".into()));
        }
        if owned.is_going(context) {
            return passing("it is being deleted");
        }
        if owned.claim.stage < Stage::Started || !survey.footprints.contains_key(&listed.vmid) {
            return passing("it is being set up");
        }
        if !survey.inventory.is_online(&listed.node) {
            return passing("its node is offline");
        }
        match (listed.lock.as_deref(), listed.hastate.as_deref()) {
            _ if listed.template => return Err(Hold::Fixed("it has been made a template".into())),
            (Some("suspended"), _) => {
                return Err(Hold::Fixed("it is hibernated; resume it".into()));
            }
            (Some(lock), _) => return passing(&format!("it is locked ({lock})")),
            (None, None | Some("started" | "stopped" | "ignored" | "disabled")) => {}
            (None, Some("error")) => {
                return Err(Hold::Fixed("its HA resource is in error; mend that".into()));
            }
            (None, Some(state)) => return passing(&format!("its HA state is {state}")),
        }
        let failures = self.failures.lock();
        let own = Vec::from_iter(failures.iter().filter(|it| it.vmid == listed.vmid));
        match own.last() {
            Some(last) if own.len() >= TRIES => Err(Hold::Fixed(give_up(&last.cause))),
            Some(last) if last.at.elapsed() < RETRY_PAUSE => passing(&last.cause),
            _ => Ok(()),
        }
    }

    /// The VM as the scheduler is to see it. One that has not been inspected is taken to be free to move.
    pub fn movable(
        &self,
        context: &Context,
        survey: &Survey,
        listed: &GuestEntry,
        owned: &Owned,
    ) -> Result<MovableVm, Hold> {
        self.check_listing(context, survey, listed, owned)?;
        let (_, rules) = owned.rules(context).map_err(|detail| Hold::Fixed(detail.message))?;
        let mut vm = MovableVm {
            node: listed.node.clone(),
            footprint: survey.footprints.get(&listed.vmid).cloned().unwrap_or_default(),
            constraints: rules.constraints,
            limits: rules.limits,
            volumes: Vec::new(),
            barred: BTreeMap::new(),
        };
        let Some(inspection) =
            self.inspections.get(&listed.vmid).filter(|it| it.node == listed.node)
        else {
            return Ok(vm);
        };
        let Findings { mobility, ha_nodes } = match &inspection.result {
            Ok(findings) => findings,
            Err(Uninspected::Stranger) => return Err(Hold::Stranger),
            Err(Uninspected::Refused(why)) => return Err(Hold::Fixed(why.clone())),
            Err(Uninspected::Failed(why)) => return Err(Hold::Passing(why.clone())),
        };
        match mobility.hindrance(&owned.claim) {
            Some(seed @ Hindrance::LocalSeed) => return Err(Hold::Passing(seed.to_string())),
            Some(hindrance) => return Err(Hold::Immobile(hindrance.to_string())),
            None => {}
        }
        vm.constraints.node_lists.extend(ha_nodes.clone());
        vm.volumes = mobility.volumes();
        vm.barred = mobility.barred_nodes(rules.ha.as_ref());
        let failures = self.failures.lock();
        let own = || failures.iter().filter(|it| it.vmid == listed.vmid);
        for failure in own() {
            if own().filter(|it| it.target == failure.target).count() >= TRIES_PER_TARGET {
                vm.barred
                    .insert(failure.target.clone(), Rejection::Barred(give_up(&failure.cause)));
            }
        }
        Ok(vm)
    }
}

fn give_up(cause: &str) -> String {
    format!("{cause}. To try again, repeat the command or raise spec.attempt")
}
