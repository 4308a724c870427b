//! Chooses the nodes that existing VMs move to, for a drain or to restore their spread.

use std::{cmp::Reverse, collections::BTreeMap};

use capve_proxmox::{Arch, ByteSize, NodeName, StorageId};

use crate::{Constraints, Footprint, Limits, NoFit, Node, Rejection, Request, Scheduler, Snapshot};

/// A VM that may be moved. The snapshot counts its footprint on its node.
#[derive(Clone, Debug)]
pub struct MovableVm {
    pub node: NodeName,
    pub footprint: Footprint,
    pub constraints: Constraints,
    pub limits: Limits,
    /// The storage and size of each of its volumes. Those that are not shared are copied.
    pub volumes: Vec<(StorageId, ByteSize)>,
    /// The nodes that it cannot move to, whatever their load.
    pub barred: BTreeMap<NodeName, Rejection>,
}

/// The moves that restore the spread. Each VM is given by its place in the list that was planned.
#[derive(Debug, Default, PartialEq)]
pub struct Rebalance {
    /// The moves, in the order in which they are to be made.
    pub moves: Vec<(usize, NodeName)>,
    /// The VMs that are still in a wrong place after those, each with why.
    pub stuck: Vec<(usize, NoFit)>,
}

impl MovableVm {
    fn request(&self, arch: Arch) -> Request {
        Request {
            arch,
            size: self.footprint.size,
            constraints: self.constraints.clone(),
            affinity: self.footprint.affinity.clone(),
            limits: self.limits,
            ..Request::default()
        }
    }

    fn must_be_with(&self, other: &Self) -> bool {
        let requires = |one: &Self, other: &Self| {
            let mut groups = one.footprint.affinity.required_affinity();
            groups.any(|group| other.footprint.affinity.tags.contains(group))
        };
        requires(self, other) || requires(other, self)
    }

    /// Makes this stand for `other` too, as both must go to one node.
    fn absorb(&mut self, other: &Self) {
        let (own, more) = (&mut self.footprint, &other.footprint);
        own.size = own.size + more.size;
        own.affinity.tags.extend(more.affinity.tags.iter().cloned());
        own.affinity.rules.extend(more.affinity.rules.iter().cloned());
        self.constraints.node_lists.extend(other.constraints.node_lists.iter().cloned());
        self.volumes.extend(other.volumes.iter().cloned());
        self.barred.extend(other.barred.clone());
    }

    fn check_volumes(&self, node: &Node) -> Result<(), Rejection> {
        let mut sizes = BTreeMap::<_, ByteSize>::new();
        for (id, size) in &self.volumes {
            let total = sizes.entry(id).or_default();
            *total = total.saturating_add(*size);
        }
        for (id, size) in sizes {
            node.named_storage(id)?.check_move(size, &self.limits)?;
        }
        Ok(())
    }

    /// Whether the VM breaks one of its rules on `here`. The snapshot does not count it.
    fn breaks_rule(&self, here: &Node, all: &[Node]) -> bool {
        let (affinity, constraints) = (&self.footprint.affinity, &self.constraints);
        let is_excluded = constraints.check_lists(&here.name).is_err()
            || constraints.node_regex.as_ref().is_some_and(|it| !it.matches(here.name.as_str()));
        is_excluded
            || affinity.required_anti_affinity().any(|group| here.load.members(group) > 0)
            || affinity.tags.iter().any(|tag| here.load.shuns(tag))
            || all.iter().any(|other| self.partners_on(other) > self.partners_on(here))
    }

    /// The number of guests on `node` that the VM must be with.
    fn partners_on(&self, node: &Node) -> usize {
        self.footprint.affinity.required_affinity().map(|group| node.load.members(group)).sum()
    }

    /// The number of VMs of its set on `node`.
    fn peers_on(&self, node: &Node) -> usize {
        self.footprint.affinity.set.as_ref().map_or(0, |set| node.load.peers(set)[1])
    }

    /// Whether the VM's set would be spread better with it on `other`, which it is allowed on.
    fn spreads_better_on(&self, other: &Node, here: &Node) -> bool {
        other.crowding(self.peers_on(other)) < here.crowding(self.peers_on(here))
            && self.partners_on(here) == 0
            && other.unavailable.is_none()
            && self.constraints.check_lists(&other.name).is_ok()
    }
}

impl Scheduler {
    /// The node that each of `vms` is to move to. Those that must stay together get one node.
    pub fn plan_drain(
        &self,
        mut snapshot: Snapshot,
        vms: &[MovableVm],
    ) -> Vec<Result<NodeName, NoFit>> {
        let mut order = Vec::from_iter(0..vms.len());
        order.sort_by_key(|index| {
            let Footprint { affinity, size, .. } = &vms[*index].footprint;
            Reverse((affinity.is_control_plane(), size.memory))
        });
        let mut targets = BTreeMap::new();
        while !order.is_empty() {
            let mut group = vec![order.remove(0)];
            let mut whole = vms[group[0]].clone();
            while let Some(at) = order.iter().position(|index| whole.must_be_with(&vms[*index])) {
                whole.absorb(&vms[order[at]]);
                group.push(order.remove(at));
            }
            for vm in group.iter().map(|index| &vms[*index]) {
                snapshot.evict(&vm.node, &vm.footprint);
            }
            let target = self.choose_target(&whole, &snapshot, |node| node.name != whole.node);
            for index in group {
                let vm = &vms[index];
                match &target {
                    Ok(node) => snapshot.admit_move(node, &vm.footprint, &vm.volumes),
                    Err(_) => snapshot.admit_move(&vm.node, &vm.footprint, &[]),
                }
                targets.insert(index, target.clone());
            }
        }
        targets.into_values().collect()
    }

    /// The fewest moves of `vms` that mend their required rules, and spread each set evenly.
    /// No VM moves twice.
    pub fn plan_rebalance(&self, mut snapshot: Snapshot, vms: &[MovableVm]) -> Rebalance {
        let mut plan = Rebalance::default();
        let mut unmoved = Vec::from_iter(0..vms.len());
        loop {
            // A rule comes before the spread, and the most crowded node gives a VM up first.
            unmoved.sort_by_cached_key(|index| {
                let vm = &vms[*index];
                let here = snapshot.nodes.iter().find(|node| node.name == vm.node);
                let has_rule = vm.footprint.affinity.rules.iter().any(|rule| rule.required);
                let peers = here.map_or(0, |here| vm.peers_on(here));
                let partners = here.map_or(0, |here| vm.partners_on(here));
                (
                    !has_rule,
                    partners,
                    !vm.footprint.affinity.is_control_plane(),
                    Reverse(peers),
                    *index,
                )
            });
            plan.stuck.clear();
            let mut moved = None;
            for (at, index) in unmoved.iter().enumerate() {
                let vm = &vms[*index];
                snapshot.evict(&vm.node, &vm.footprint);
                match self.better_node(vm, &snapshot) {
                    Ok(Some(target)) => {
                        snapshot.admit_move(&target, &vm.footprint, &vm.volumes);
                        plan.moves.push((*index, target));
                        moved = Some(at);
                        break;
                    }
                    Ok(None) => {}
                    Err(no_fit) => plan.stuck.push((*index, no_fit)),
                }
                snapshot.admit_move(&vm.node, &vm.footprint, &[]);
            }
            match moved {
                Some(at) => drop(unmoved.remove(at)),
                None => return plan,
            }
        }
    }

    /// The node that `vm`, which `snapshot` does not count, had better be on. `None` if it is well placed.
    fn better_node(&self, vm: &MovableVm, snapshot: &Snapshot) -> Result<Option<NodeName>, NoFit> {
        let Some(here) = snapshot.nodes.iter().find(|node| node.name == vm.node) else {
            return Ok(None);
        };
        if vm.breaks_rule(here, &snapshot.nodes) {
            let most = snapshot.nodes.iter().map(|node| vm.partners_on(node)).max().unwrap_or(0);
            let is_candidate = |node: &Node| node.name != here.name && vm.partners_on(node) == most;
            return self.choose_target(vm, snapshot, is_candidate).map(Some);
        }
        let is_candidate = |node: &Node| vm.spreads_better_on(node, here);
        if !snapshot.nodes.iter().any(is_candidate) {
            return Ok(None);
        }
        let target = self.choose_target(vm, snapshot, is_candidate)?;
        // A preferred affinity counts for more than the spread.
        let both = Vec::from_iter(
            snapshot.nodes.iter().filter(|it| it.name == target || it.name == here.name),
        );
        let best = self.best(&vm.request(here.arch), &both, 0);
        Ok(best.map(|best| both[best].name.clone()).filter(|best| *best == target))
    }

    /// The best node for `vm` among the candidates.
    fn choose_target(
        &self,
        vm: &MovableVm,
        snapshot: &Snapshot,
        is_candidate: impl Fn(&Node) -> bool,
    ) -> Result<NodeName, NoFit> {
        let source = snapshot.nodes.iter().find(|node| node.name == vm.node);
        let request = vm.request(source.map(|node| node.arch).unwrap_or_default());
        let mut fitting = Vec::new();
        let mut rejected = Vec::new();
        for node in snapshot.nodes.iter().filter(|node| is_candidate(node)) {
            let check = || {
                self.check_node(&request, node, &snapshot.nodes)?;
                if let Some(rejection) = vm.barred.get(&node.name) {
                    return Err(rejection.clone());
                }
                // A migration that cannot start its VM leaves copies of the disks behind.
                if node.is_failing {
                    return Err(Rejection::Failing);
                }
                vm.check_volumes(node)
            };
            match check() {
                Ok(()) => fitting.push(node),
                Err(rejection) => rejected.push((node.name.clone(), rejection)),
            }
        }
        let best = self.best(&request, &fitting, 0).ok_or(NoFit::Node(rejected))?;
        Ok(fitting[best].name.clone())
    }
}

#[cfg(test)]
mod tests;
