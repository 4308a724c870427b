//! Runs the plugins, stage by stage.

use std::iter::successors;

use capve_proxmox::{NodeName, VmId};

use crate::{
    Config, ConfigError, Load, NoFit, Node, Rejection, Request, Snapshot, Storages,
    config::Stage,
    plugins::{self, Filter, Plugin, Score, VmIdRule},
    rejection::Rejections,
};

/// The VMID that owns proxmox-csi-plugin's volumes. Destroying a VM with it could delete them.
pub const VOLUME_OWNER: u32 = 9999;
/// The default VMIDs: clear of those that people pick, and in Proxmox's default `next-id` range.
pub const DEFAULT_VMIDS: std::ops::Range<u32> = 100_000..1_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: NodeName,
    pub vmid: VmId,
    pub storages: Storages,
}

pub struct Scheduler {
    filters: Vec<&'static dyn Filter>,
    scores: Vec<&'static dyn Score>,
    vmid_rules: Vec<&'static dyn VmIdRule>,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self {
            filters: enabled(plugins::FILTERS, &None),
            scores: enabled(plugins::SCORES, &None),
            vmid_rules: enabled(plugins::VMID_RULES, &None),
        }
    }
}

impl Scheduler {
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        check_names("filters", plugins::FILTERS, &config.filters)?;
        check_names("scores", plugins::SCORES, &config.scores)?;
        check_names("vmids", plugins::VMID_RULES, &config.vmids)?;
        Ok(Self {
            filters: enabled(plugins::FILTERS, &config.filters),
            scores: enabled(plugins::SCORES, &config.scores),
            vmid_rules: enabled(plugins::VMID_RULES, &config.vmids),
        })
    }

    /// Places the VM on the best-scoring node. Ties go by name; all randomness comes from `seed`.
    pub fn place(
        &self,
        request: &Request,
        snapshot: &Snapshot,
        seed: u64,
    ) -> Result<Placement, NoFit> {
        let (mut fitting, rejected) = self.filter(request, snapshot);
        let nodes = Vec::from_iter(fitting.iter().map(|(node, _)| *node));
        let best = self.best(request, &nodes, seed).ok_or(NoFit::Node(rejected))?;
        let (node, storages) = fitting.swap_remove(best);
        let vmid = self.choose_vmid(request, snapshot, seed)?;
        Ok(Placement { node: node.name.clone(), storages, vmid })
    }

    /// The nodes that can take the VM, each with its storages, and why the others cannot.
    fn filter<'a>(
        &self,
        request: &Request,
        snapshot: &'a Snapshot,
    ) -> (Vec<(&'a Node, Storages)>, Rejections) {
        let mut fitting = Vec::new();
        let mut rejected = Vec::new();
        for node in &snapshot.nodes {
            match self.check(request, node, &snapshot.nodes) {
                Ok(storages) => fitting.push((node, storages)),
                Err(rejection) => rejected.push((node.name.clone(), rejection)),
            }
        }
        if !fitting.iter().all(|(node, _)| request.avoids(node)) {
            let avoided = fitting.extract_if(.., |(node, _)| request.avoids(node));
            rejected.extend(avoided.map(|(node, _)| (node.name.clone(), Rejection::Failing)));
        }
        (fitting, rejected)
    }

    /// The place among `nodes` of the one that scores highest. Ties go by name.
    pub(crate) fn best(&self, request: &Request, nodes: &[&Node], seed: u64) -> Option<usize> {
        let mut totals = vec![0.0; nodes.len()];
        for plugin in &self.scores {
            for (total, score) in totals.iter_mut().zip(plugin.scores(request, nodes, seed)) {
                *total += plugin.weight() * score;
            }
        }
        (0..nodes.len()).max_by(|a, b| {
            totals[*a].total_cmp(&totals[*b]).then(nodes[*b].name.cmp(&nodes[*a].name))
        })
    }

    /// The same choice as `place`, and why its node won.
    pub fn explain(
        &self,
        request: &Request,
        snapshot: &Snapshot,
        seed: u64,
    ) -> Result<(Placement, String), NoFit> {
        let placement = self.place(request, snapshot, seed)?;
        let (fitting, rejected) = self.filter(request, snapshot);
        let fitting = Vec::from_iter(fitting.into_iter().map(|(node, _)| node));
        let winner = fitting.iter().position(|node| node.name == placement.node).unwrap_or(0);
        let leads = |plugin: &&&dyn Score| {
            let scores = plugin.scores(request, &fitting, seed);
            scores.iter().all(|other| *other <= scores[winner])
                && scores.iter().any(|other| *other < scores[winner])
        };
        let merits: Vec<_> =
            self.scores.iter().filter(leads).map(|plugin| plugin.merit()).collect();
        let mut why = match (fitting.len(), merits.is_empty()) {
            (1, _) => "the only node that fits".to_owned(),
            (_, true) => "the first of equals".to_owned(),
            (_, false) => merits.join(", "),
        };
        if !rejected.is_empty() {
            why += &format!(". Passed over: {}", NoFit::by_reason(&rejected));
        }
        Ok((placement, why))
    }

    /// Whether an earlier choice of `node` still meets the request. Load and free space are not
    /// checked again: otherwise two VMs could each wait for the other's reservation to go.
    pub fn still_fits(&self, request: &Request, node: &Node, earlier: &Placement) -> bool {
        let request =
            Request { storages: request.storages.or(&earlier.storages), ..request.clone() };
        let mut node = Node { load: Load::default(), ..node.clone() };
        node.storages.iter_mut().for_each(|storage| storage.free_bytes = None);
        self.check(&request, &node, &[]).as_ref() == Ok(&earlier.storages)
            && self.allows_vmid(&request, earlier.vmid)
    }

    /// The storages that `request` would get on `node`, if it could go there with no other guest.
    pub fn storages_on(&self, request: &Request, node: &Node) -> Result<Storages, Rejection> {
        self.check(request, &Node { load: Load::default(), ..node.clone() }, &[])
    }

    fn check(&self, request: &Request, node: &Node, all: &[Node]) -> Result<Storages, Rejection> {
        self.check_node(request, node, all)?;
        request.storages.resolve(node, &request.limits)
    }

    /// Checks all but the storages.
    pub(crate) fn check_node(
        &self,
        request: &Request,
        node: &Node,
        all: &[Node],
    ) -> Result<(), Rejection> {
        request.constraints.check_lists(&node.name)?;
        if let Some(rejection) = &node.unavailable {
            return Err(rejection.clone());
        }
        if node.arch != request.arch && !request.is_emulated {
            return Err(Rejection::OtherArch(node.arch));
        }
        self.filters.iter().try_for_each(|filter| filter.check(request, node, all))?;
        // What Proxmox itself would refuse cannot be configured away.
        if request.size.cpus > node.capacity.cpus {
            return Err(Rejection::TooFewCpus { has: node.capacity.cpus });
        }
        node.check_devices(&request.devices)?;
        match node.bridges.as_ref().and_then(|present| request.bridges.difference(present).next()) {
            Some(missing) => Err(Rejection::NoBridge(missing.clone())),
            None => Ok(()),
        }
    }

    /// Whether the user's rules let the VM have `vmid`.
    pub fn allows_vmid(&self, request: &Request, vmid: VmId) -> bool {
        self.next_allowed_vmid(request, vmid.get()) == Some(vmid)
    }

    /// The lowest VMID from `first` on that the user's rules allow.
    fn next_allowed_vmid(&self, request: &Request, first: u32) -> Option<VmId> {
        let constraints = &request.constraints;
        if let Some(pinned) = constraints.vmid {
            return (pinned.get() >= first && pinned.get() != VOLUME_OWNER).then_some(pinned);
        }
        let mut number = first;
        loop {
            let mut next = if number == VOLUME_OWNER { number + 1 } else { number };
            if let Some(allowed) = constraints.allowed_vmids {
                next = allowed.next_from(next)?;
            }
            for rule in &self.vmid_rules {
                next = rule.next_allowed(constraints, next)?;
            }
            if next == number {
                return VmId::try_from(number).ok();
            }
            number = next;
        }
    }

    /// The lowest free VMID that the user's rules allow. With no rule, a random default VMID: the
    /// lowest free one is what other clients take, and may have just been freed.
    fn choose_vmid(
        &self,
        request: &Request,
        snapshot: &Snapshot,
        seed: u64,
    ) -> Result<VmId, NoFit> {
        let constraints = &request.constraints;
        let mut rules: Vec<_> =
            self.vmid_rules.iter().filter_map(|rule| rule.describe(constraints)).collect();
        let has_rule = constraints.vmid.is_some() || !rules.is_empty();
        rules.extend(constraints.allowed_vmids.map(|range| format!("in the identity's {range}")));
        let is_free = |vmid: &VmId| !snapshot.taken.contains(vmid);
        let wanted = match constraints.vmid {
            Some(pinned) => pinned.to_string(),
            None if !rules.is_empty() => rules.join(" and "),
            None => "at all".to_owned(),
        };
        if !has_rule {
            return constraints.default_vmids(seed).find(is_free).ok_or(NoFit::VmId(wanted));
        }
        let lowest = self.next_allowed_vmid(request, VmId::MIN);
        successors(lowest, |vmid| self.next_allowed_vmid(request, vmid.get() + 1))
            .find(is_free)
            .ok_or(NoFit::VmId(wanted))
    }
}

fn enabled<P: Plugin + ?Sized>(all: &[&'static P], stage: &Stage) -> Vec<&'static P> {
    let switch = |plugin: &P| Some(stage.as_ref()?.get(plugin.name())?.enable);
    all.iter().copied().filter(|plugin| switch(plugin).unwrap_or(plugin.on_by_default())).collect()
}

fn check_names<P: Plugin + ?Sized>(
    stage: &'static str,
    all: &[&P],
    switches: &Stage,
) -> Result<(), ConfigError> {
    let known: Vec<_> = all.iter().map(|plugin| plugin.name()).collect();
    match switches.iter().flatten().find(|(name, _)| !known.contains(&name.as_str())) {
        Some((name, _)) => {
            Err(ConfigError::UnknownPlugin { stage, name: name.clone(), known: known.join(", ") })
        }
        None => Ok(()),
    }
}
