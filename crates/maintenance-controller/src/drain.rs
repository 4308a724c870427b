//! Works out what becomes of each guest on a node, and which migrations are to begin.

use std::collections::{BTreeMap, BTreeSet};

use capve_api::maintenance::{Guest, GuestState};
use capve_controller::Context;
use capve_proxmox::{Error, GuestEntry, NodeName, VmId};
use capve_vm::{Claim, Owner, Stage};

use crate::{
    orders,
    owners::{self, Owned},
    site_search::FoundSite,
    survey::{Hold, Run, Survey},
};

pub struct DrainPlan {
    pub survey: Survey,
    pub guests: BTreeMap<VmId, Guest>,
    pub owners: BTreeMap<VmId, Owned>,
    /// The VMs that cannot migrate, and could be replaced.
    pub immobile: Vec<VmId>,
    /// The VMs that have a target, in the order in which they are to go.
    queued: Vec<(VmId, NodeName)>,
}

/// The plan for `node`. Unless it `drains`, every guest stays.
pub async fn plan(
    context: &Context,
    run: &mut Run,
    found: &FoundSite,
    node: &NodeName,
    drains: bool,
    limit: usize,
) -> Result<DrainPlan, Error> {
    let mut plan = look(context, run, found, node, drains).await?;
    let free = limit.saturating_sub(orders::count(context, found.identity));
    let next = BTreeSet::from_iter(plan.queued.iter().take(free).map(|(vmid, _)| *vmid));
    let mut due = Vec::new();
    for (listed, owned) in plan.owned_vms().filter(|_| drains) {
        if context.migrations.of(&owned.claim.owner).is_none()
            && run.check_listing(context, &plan.survey, listed, owned).is_ok()
            && !run.has_inspected(listed, next.contains(&listed.vmid))
        {
            due.push((listed.clone(), owned.clone()));
        }
    }
    if !due.is_empty() {
        run.inspect(context, due).await;
        plan = look(context, run, found, node, drains).await?;
    }
    plan.read_power(found, node).await;
    Ok(plan)
}

async fn look(
    context: &Context,
    run: &Run,
    found: &FoundSite,
    node: &NodeName,
    drains: bool,
) -> Result<DrainPlan, Error> {
    // These are read before the guests, so that a VM which is made in between is in one of the two.
    let mut unmade = owners::at_site(context, found.identity, |_, at| at == node.as_str());
    unmade.retain(|_, Owned { claim, .. }| {
        run.is_recent() && claim.stage == Stage::Claimed && claim.node == *node
    });
    let mut plan = DrainPlan::new(context, run, found, Survey::take(found).await?, node, drains);
    plan.add_unmade(unmade.values().map(|owned| &owned.claim));
    Ok(plan)
}

impl DrainPlan {
    fn new(
        context: &Context,
        run: &Run,
        found: &FoundSite,
        survey: Survey,
        node: &NodeName,
        drains: bool,
    ) -> Self {
        let inventory = survey.inventory.clone();
        let here = BTreeSet::from_iter(
            inventory.guests().filter(|it| it.node == *node).map(|it| it.vmid.get()),
        );
        let owners = owners::at_site(context, found.identity, |vmid, _| here.contains(&vmid));
        let mut plan = Self {
            survey,
            guests: BTreeMap::new(),
            owners,
            immobile: Vec::new(),
            queued: Vec::new(),
        };

        let mut vmids = Vec::new();
        let mut movable = Vec::new();
        for listed in inventory.guests().filter(|it| it.node == *node) {
            let owned =
                plan.owners.get(&listed.vmid).filter(|_| inventory.vms.contains_key(&listed.vmid));
            let mut guest = plan.survey.entry(listed, owned);
            let order = owned.and_then(|owned| context.migrations.of(&owned.claim.owner));
            let outcome = match (owned, order) {
                (_, Some(order)) => {
                    orders::show_in(&mut guest, GuestState::Migrating, &order.migration.to);
                    plan.guests.insert(listed.vmid, guest);
                    continue;
                }
                (None, _) if listed.template => Err(Hold::Fixed("it is a template".into())),
                (None, _) => Err(Hold::Stranger),
                (Some(_), _) if !drains => {
                    Err(Hold::Fixed("the node is only cordoned; drain it".into()))
                }
                (Some(owned), _) => run.movable(context, &plan.survey, listed, owned),
            };
            plan.guests.insert(listed.vmid, guest);
            match outcome {
                Ok(vm) => {
                    vmids.push(listed.vmid);
                    movable.push(vm);
                }
                Err(hold) => plan.hold(listed.vmid, hold),
            }
        }
        let targets = context.sites.scheduler().plan_drain(plan.survey.snapshot.clone(), &movable);
        for (vmid, target) in vmids.into_iter().zip(targets) {
            match target {
                Ok(target) => plan.queue(vmid, target),
                Err(no_fit) => plan.hold(vmid, Hold::of_no_fit(&no_fit)),
            }
        }
        plan
    }

    fn hold(&mut self, vmid: VmId, hold: Hold) {
        if matches!(hold, Hold::Immobile(_)) {
            self.immobile.push(vmid);
        }
        if let Some(guest) = self.guests.get_mut(&vmid) {
            hold.show_in(guest);
        }
    }

    fn queue(&mut self, vmid: VmId, target: NodeName) {
        if let Some(guest) = self.guests.get_mut(&vmid) {
            orders::show_in(guest, GuestState::Queued, &target);
        }
        self.queued.push((vmid, target));
    }

    /// Adds the VMs that were placed on the node before its cordon, and may be made there yet.
    fn add_unmade<'a>(&mut self, claims: impl Iterator<Item = &'a Claim>) {
        for claim in claims {
            self.guests.entry(claim.vmid).or_insert_with(|| {
                let mut guest = Guest::default();
                guest.vm_id = claim.vmid.get();
                guest.owner = Some(claim.owner.to_string());
                guest.node = claim.node.to_string();
                Hold::Passing("it was placed here before the cordon, and is not made yet".into())
                    .show_in(&mut guest);
                guest
            });
        }
    }

    /// Asks the node which of its guests run, as the cluster's list has only samples of that.
    /// If the node does not answer, any of them may.
    async fn read_power(&mut self, found: &FoundSite, node: &NodeName) {
        let inventory = &self.survey.inventory;
        if self.guests.is_empty() || !inventory.is_online(node) {
            return;
        }
        let read = found.site.client.running_guests(node);
        let running = found.site.reader.unresponsive_nodes.ask(node, read).await;
        for listed in inventory.guests() {
            if let Some(guest) = self.guests.get_mut(&listed.vmid) {
                guest.running = match &running {
                    Ok(running) => running.contains(&listed.vmid),
                    Err(_) => !listed.template,
                };
            }
        }
    }

    /// The VMs on the node that some object claims.
    fn owned_vms(&self) -> impl Iterator<Item = (&GuestEntry, &Owned)> {
        self.guests
            .keys()
            .filter_map(|vmid| self.survey.inventory.vms.get(vmid).zip(self.owners.get(vmid)))
    }

    /// Prepares the orders for as many queued VMs as may go now, and returns their owners.
    pub fn begin_migrations(&mut self, context: &Context, run: &Run, limit: usize) -> Vec<Owner> {
        let mut begun = Vec::new();
        for (vmid, target) in &self.queued {
            let (Some(listed), Some(owned)) =
                (self.survey.inventory.vms.get(vmid), self.owners.get(vmid))
            else {
                continue;
            };
            if run.has_inspected(listed, true)
                && !self.has_moving_peer(context, *vmid)
                && orders::prepare(context, run, &owned.claim, target, limit)
                && let Some(guest) = self.guests.get_mut(vmid)
            {
                guest.state = GuestState::Migrating;
                begun.push(owned.claim.owner.clone());
            }
        }
        begun
    }

    /// Whether another machine of the VM's control plane is migrating. Each is paused for a moment.
    fn has_moving_peer(&self, context: &Context, vmid: VmId) -> bool {
        let control_plane = |vmid: VmId| {
            let set = self.survey.footprints.get(&vmid)?.affinity.set.as_ref()?;
            set.is_control_plane.then_some(&set.name)
        };
        let own = control_plane(vmid);
        own.is_some()
            && context
                .migrations
                .orders
                .lock()
                .values()
                .any(|order| control_plane(order.vmid) == own)
    }
}
