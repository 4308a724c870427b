//! A VM's enrolment in Proxmox's HA manager.
//!
//! Our resource is known by the UUID in its comment, and our group or node rule by that in its name.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use capve_proxmox::{HaConfig, HaResource, HaRule, NodeName, StorageId, VolumeId};
use capve_scheduler::VOLUME_OWNER;

use crate::{
    Claim, Disk, SeedForm, Vm,
    ha_spread::{self, Spread},
};

const APART: &str = "apart=";

/// What the owner asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HaSpec {
    /// Where a failover may go; `None` is anywhere.
    pub nodes: Option<BTreeSet<NodeName>>,
    /// The nodes that the owner's identity allows. A VM that is on another may stay there.
    pub allowed_nodes: Option<BTreeSet<NodeName>>,
    /// The administrator's group or node rule, which takes the place of both.
    pub group: Option<String>,
    /// The administrator's further rules.
    pub rules: Vec<String>,
    /// The groups whose members must not share a node.
    pub apart: Vec<String>,
    /// The ID of the control plane whose machines are to be kept apart where that blocks no failover.
    pub spread: Option<String>,
    /// The node that the VM is being moved to, which our own rules must allow meanwhile.
    pub moving_to: Option<NodeName>,
}

/// What was read for an HA spec.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HaView {
    pub config: Arc<HaConfig>,
    pub nodes: BTreeSet<NodeName>,
    /// The shared storages, each with the nodes that have it.
    pub shared_storages: BTreeMap<StorageId, BTreeSet<NodeName>>,
    pub layout: HaLayout,
}

/// Where the HA resources are, and where they could go.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HaLayout {
    /// The node of each resource.
    pub locations: BTreeMap<String, NodeName>,
    /// The nodes that are online, and neither cordoned nor in maintenance.
    pub open_nodes: BTreeSet<NodeName>,
}

/// Why HA would not do all that was asked. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HaLimitation {
    #[error("it is off, and enrolling it would start it")]
    Off,
    #[error("someone else has enrolled it, and that is left as it is; remove their HA resource")]
    EnrolledByHand,
    #[error("its HA resource is {0}; set that to started")]
    Suspended(String),
    #[error("the rule {0} decides where it may go; take it out of that, or name that as its group")]
    Overruled(String),
    #[error("it is kept to its node until it has booted and its seed, on local storage, is gone")]
    LocalSeed,
    #[error(
        "it is kept to its node, as {0} is on local storage; use a shared one, or replicate it and name a group"
    )]
    LocalVolume(VolumeId),
    #[error("it may be on no other node; widen its failure domain or placement.nodes")]
    NoOtherNode,
    #[error(
        "a failover may put it with another member of {0}, which has more than there are nodes"
    )]
    NotApart(String),
    #[error("the rule {0} is disabled, or in conflict with another; Proxmox shows which under HA")]
    NotInForce(String),
    #[error(
        "it is not in the rule {0}, whose members Proxmox lets share only one node rule; put its disks on shared storage, and name a group or no nodes"
    )]
    NotTogether(String),
    #[error(
        "it is in no resource affinity rule, as Proxmox allows that to no member of {0}, which has priorities; give its nodes one priority"
    )]
    Prioritized(String),
    #[error("a failover may put it beside another control plane machine, as {0}")]
    NotSpread(&'static str),
}

/// What keeps a VM to certain nodes.
#[derive(Debug, PartialEq)]
pub(crate) enum HaNodeRestriction<'a> {
    Free,
    Own(BTreeSet<NodeName>),
    Administrators(&'a str),
}

impl Claim {
    /// The name of its own group or node rule.
    pub(crate) fn ha_name(&self) -> String {
        format!("capve-{}", self.uuid)
    }

    pub(crate) fn owns_resource(&self, resource: &HaResource) -> bool {
        resource.comment.split(' ').next() == Some(&self.ha_name())
    }
}

impl HaView {
    /// The resources that have said that they are to stay away from each other as members of `group`.
    pub(crate) fn apart(&self, group: &str) -> BTreeSet<&str> {
        self.resources_with(&format!("{APART}{group}"))
    }

    /// Those of CAPVE's resources that have `word` in their comment.
    pub(crate) fn resources_with(&self, word: &str) -> BTreeSet<&str> {
        let has_it = |resource: &&HaResource| {
            resource.comment.starts_with("capve-")
                && resource.comment.split(' ').any(|it| it == word)
        };
        self.config.resources.iter().filter(has_it).map(|resource| &*resource.sid).collect()
    }
}

impl HaSpec {
    /// Proxmox moves a VM whatever its storage, and it would not start without these.
    fn local_dependency(&self, claim: &Claim, vm: &Vm, view: &HaView) -> Option<HaLimitation> {
        let is_local = |volume: &VolumeId| !view.shared_storages.contains_key(&volume.storage);
        let seed = claim.seed_volumes();
        // A CSI driver's volumes come and go unseen.
        let stays = |volume: &VolumeId| {
            volume.owner().is_none_or(|owner| owner.get() != VOLUME_OWNER)
                || Disk::uuid_of_kept(volume).is_some()
        };
        // Whoever names a group answers for the disks, which may be replicated.
        let mut disks = vm.config.volumes().filter(|disk| stays(disk) && !seed.contains(disk));
        let disk = disks.find(is_local).filter(|_| self.group.is_none());
        let seed = seed.into_iter().find(is_local).filter(|_| claim.is_seed_attached(&vm.config));
        match (disk, seed) {
            (None, Some(_)) if claim.seed_form() != Some(SeedForm::Cappx) => {
                Some(HaLimitation::LocalSeed)
            }
            (disk, seed) => disk.or(seed).map(HaLimitation::LocalVolume),
        }
    }

    pub(crate) fn restriction(
        &self,
        claim: &Claim,
        vm: &Vm,
        view: &HaView,
    ) -> HaNodeRestriction<'_> {
        let here =
            || HaNodeRestriction::Own(self.moving_to.iter().chain([&vm.node]).cloned().collect());
        let reaches = vm.config.volumes().filter_map(|it| view.shared_storages.get(&it.storage));
        let mut nodes =
            reaches.chain(&self.nodes).fold(view.nodes.clone(), |all, some| &all & some);
        if let Some(allowed) = &self.allowed_nodes {
            nodes.retain(|node| allowed.contains(node) || *node == vm.node);
        }
        match &self.group {
            _ if self.local_dependency(claim, vm, view).is_some() => here(),
            Some(group) => HaNodeRestriction::Administrators(group),
            None if nodes.is_empty() => here(),
            None if self.nodes.is_none() && nodes == view.nodes => HaNodeRestriction::Free,
            None => HaNodeRestriction::Own(nodes),
        }
    }

    /// Why Proxmox would refuse it as a member of the resource affinity `rule`, or of one of ours.
    pub(crate) fn conflict(
        restriction: &HaNodeRestriction,
        rule: Option<&HaRule>,
        config: &HaConfig,
    ) -> Option<HaLimitation> {
        match restriction {
            HaNodeRestriction::Administrators(name) if config.has_rules => {
                let group =
                    config.node_rule(name).filter(|it| it.is_in_force() && it.has_priorities());
                group.map(|group| HaLimitation::Prioritized(group.id.clone()))
            }
            HaNodeRestriction::Own(_) => rule
                .filter(|it| it.keeps_together())
                .map(|it| HaLimitation::NotTogether(it.id.clone())),
            _ => None,
        }
    }

    fn rule_limitation(
        &self,
        restriction: &HaNodeRestriction,
        config: &HaConfig,
    ) -> Option<HaLimitation> {
        let rules = Vec::from_iter(self.rules.iter().filter_map(|name| config.rule(name)));
        let group = self.group.as_ref().and_then(|name| config.node_rule(name));
        if let Some(rule) = group.iter().chain(&rules).find(|rule| !rule.is_in_force()) {
            return Some(HaLimitation::NotInForce(rule.id.clone()));
        }
        let mut wanted = rules.into_iter().map(Some).chain(self.apart.iter().map(|_| None));
        wanted.find_map(|rule| Self::conflict(restriction, rule, config))
    }

    /// The comment of our HA resource. It names all that the resource has joined, so that a change
    /// to any of it shows.
    pub(crate) fn comment(&self, claim: &Claim, restriction: &HaNodeRestriction) -> String {
        let mut words = vec![claim.ha_name()];
        words.extend(match restriction {
            HaNodeRestriction::Free => None,
            HaNodeRestriction::Own(_) => Some("restricted".to_owned()),
            HaNodeRestriction::Administrators(group) => Some(format!("group={group}")),
        });
        words.extend(self.rules.iter().map(|rule| format!("rule={rule}")));
        words.extend(self.apart.iter().map(|group| format!("{APART}{group}")));
        words.extend(self.spread.as_deref().map(ha_spread::comment_word));
        words.join(" ")
    }

    /// What still hinders a failover of a VM for which there is nothing more to do.
    pub fn limitation(&self, claim: &Claim, vm: &Vm, view: &HaView) -> Option<HaLimitation> {
        let Some(resource) = view.config.resource(&vm.vmid.sid()) else {
            return Some(HaLimitation::Off);
        };
        if !claim.owns_resource(resource) {
            return Some(HaLimitation::EnrolledByHand);
        }
        if resource.is_suspended()
            && let Some(state) = &resource.state
        {
            return Some(HaLimitation::Suspended(state.clone()));
        }
        let restriction = self.restriction(claim, vm, view);
        let mut nodes = &view.nodes;
        if let HaNodeRestriction::Own(own) = &restriction {
            nodes = own;
            if let Some(rule) = view.config.node_rule_of(&resource.sid)
                && !rule.id.ends_with(&claim.ha_name())
            {
                return Some(HaLimitation::Overruled(rule.id.clone()));
            }
        }
        if let Some(limitation) = self.local_dependency(claim, vm, view) {
            return Some(limitation);
        }
        if nodes.len() < 2 {
            return Some(HaLimitation::NoOtherNode);
        }
        if let Some(limitation) = self.rule_limitation(&restriction, &view.config) {
            return Some(limitation);
        }
        let crowded = self.apart.iter().find(|group| view.apart(group).len() > view.nodes.len());
        if let Some(group) = crowded {
            return Some(HaLimitation::NotApart(group.clone()));
        }
        match ha_spread::judge(self, vm, view) {
            Spread::Impossible(why) => Some(HaLimitation::NotSpread(why)),
            Spread::Needless | Spread::InFlux | Spread::Wanted(_) => None,
        }
    }
}
