//! The steps that enrol a VM in HA, and that take it out again.

use std::collections::BTreeSet;

use capve_proxmox::{HaChange, HaConfig, HaResource, HaRule, HaTable, NodeName, Params, Power};

use crate::{
    BlockReason, Claim, HaSpec, HaView, Observed, Step, Vm, Write,
    ha::HaNodeRestriction,
    ha_spread::{self, Spread},
};

/// The next change to the HA entries, or `None` once they are all that is wanted for `vm`, and
/// nothing else of ours.
pub fn maintain_ha(
    wanted: Option<&HaSpec>,
    claim: &Claim,
    seen: &Observed,
    vm: &Vm,
) -> Option<Step> {
    match wanted {
        None => withdraw(claim, seen, false),
        Some(_) if !claim.enrolled => Some(Step::amend(claim, |claim| claim.enrolled = true)),
        Some(wanted) => with_view(seen, |view| enrol(wanted, claim, vm, view)),
    }
}

/// The next step that takes the VM out of HA, or `None` once nothing of ours is left. If a stranger
/// has the VMID, a resource protects that.
pub fn withdraw(claim: &Claim, seen: &Observed, is_strangers: bool) -> Option<Step> {
    with_view(seen, |HaView { config, .. }| {
        let resource = config.resource(&claim.vmid.sid());
        let own = resource.filter(|resource| !is_strangers && claim.owns_resource(resource));
        let removal = own.map(|own| HaChange::Remove(HaTable::Resources, own.sid.clone()));
        Ok(removal.or_else(|| remove_own_rule(claim, config)))
    })
}

/// `step`, or what comes first if it changes the power of a VM that is enrolled.
pub fn under_ha(step: Step, claim: &Claim, seen: &Observed) -> Step {
    match step {
        // Under HA a shutdown is only a request, with no time limit of ours. The VM is enrolled
        // again once it runs.
        Step::Write(Write::ShutDown(_)) => withdraw(claim, seen, false).unwrap_or(step),
        Step::Write(Write::Start) if is_to_be_started_by_ha(claim, seen) => {
            Step::Blocked(BlockReason::HaStarting(claim.vmid))
        }
        _ => step,
    }
}

fn is_to_be_started_by_ha(claim: &Claim, seen: &Observed) -> bool {
    let Some(Ok(view)) = &seen.ha else { return false };
    view.config.resource(&claim.vmid.sid()).is_some_and(HaResource::is_started)
}

type Next = Result<Option<HaChange>, BlockReason>;

fn with_view(seen: &Observed, next: impl FnOnce(&HaView) -> Next) -> Option<Step> {
    match seen
        .ha
        .as_ref()?
        .as_ref()
        .map_err(|why| BlockReason::HaUnread(why.clone()))
        .and_then(next)
    {
        Ok(change) => Some(Step::Write(Write::ChangeHa(change?))),
        Err(block_reason) => Some(Step::Blocked(block_reason)),
    }
}

fn enrol(wanted: &HaSpec, claim: &Claim, vm: &Vm, view: &HaView) -> Next {
    let config = &*view.config;
    let sid = vm.vmid.sid();
    let restriction = wanted.restriction(claim, vm, view);
    let comment = wanted.comment(claim, &restriction);
    let resource = config.resource(&sid);
    let to_join = rules_to_join(wanted, &restriction, config)?;
    let mut apart =
        wanted.apart.iter().filter(|_| HaSpec::conflict(&restriction, None, config).is_none());
    let own_rule = match &restriction {
        HaNodeRestriction::Own(nodes) => keep_own_rule(claim, nodes, config),
        _ => remove_own_rule(claim, config),
    };

    Ok(match resource {
        Some(resource) if !claim.owns_resource(resource) => None,
        Some(resource) if resource.comment == comment => own_rule
            .or_else(|| to_join.into_iter().find_map(|rule| join(rule, &sid, config)))
            .or_else(|| apart.find_map(|group| keep_apart(group, &sid, view)))
            .or_else(|| keep_spread(wanted, vm, view)),
        // Making it again would undo what the administrator has set.
        Some(resource) if resource.is_suspended() => None,
        // A new resource starts its VM, which someone may have had a reason to stop.
        _ if vm.power != Power::Running => None,
        // It leaves all that it had joined, and starts over.
        Some(_) => Some(HaChange::Remove(HaTable::Resources, sid)),
        // A group comes before its members, and a rule after them.
        None if !config.has_rules && own_rule.is_some() => own_rule,
        None => {
            let group = match restriction {
                HaNodeRestriction::Own(_) => Some(claim.ha_name()),
                _ => to_join.first().map(|group| group.id.clone()),
            };
            let group = group.filter(|_| !config.has_rules);
            let mut params = Params::new().with("comment", comment).with("group", group);
            // Either would move the VM unasked, and so undo the spread.
            if config.has_rules {
                let has_priorities = to_join.iter().any(|rule| rule.has_priorities());
                params = params
                    .with("auto-rebalance", false)
                    .with("failback", has_priorities.then_some(false));
            }
            Some(HaChange::Add(HaTable::Resources, sid, params.with("state", "started")))
        }
    })
}

fn rules_to_join<'a>(
    wanted: &HaSpec,
    restriction: &HaNodeRestriction,
    config: &'a HaConfig,
) -> Result<Vec<&'a HaRule>, BlockReason> {
    let missing = |kind, name: &str| BlockReason::HaRuleMissing { kind, name: name.to_owned() };
    let mut rules = Vec::new();
    if let HaNodeRestriction::Administrators(name) = restriction {
        let kind = if config.has_rules { "node affinity rule" } else { "HA group" };
        rules.push(config.node_rule(name).ok_or_else(|| missing(kind, name))?);
    }
    for name in &wanted.rules {
        let rule = config.rule(name).filter(|rule| !rule.is_about_nodes());
        let rule = rule.ok_or_else(|| missing("resource affinity rule", name))?;
        if HaSpec::conflict(restriction, Some(rule), config).is_none() {
            rules.push(rule);
        }
    }
    Ok(rules)
}

fn table(config: &HaConfig) -> HaTable {
    if config.has_rules { HaTable::Rules } else { HaTable::Groups }
}

fn listing<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(items).join(",")
}

fn keep_own_rule(claim: &Claim, nodes: &BTreeSet<NodeName>, config: &HaConfig) -> Option<HaChange> {
    let name = claim.ha_name();
    let sid = claim.vmid.sid();
    let params = Params::new().with("nodes", listing(nodes.iter().map(NodeName::as_str)));
    let params = match config.has_rules {
        true => params.with("type", "node-affinity").with("resources", &sid).with("strict", true),
        false => params.with("restricted", true),
    };
    // A resource can have only one node rule, and an administrator's stays.
    let has_another = config.node_rule_of(&sid).is_some();
    match config.node_rule(&name) {
        Some(rule) if rule.nodes() == *nodes => None,
        Some(rule) => Some(HaChange::Update(table(config), rule.id.clone(), params)),
        None if has_another => None,
        None => Some(HaChange::Add(
            table(config),
            name,
            params.with("comment", claim.owner.to_string()),
        )),
    }
}

/// The removal of our group or node rule, once it has no member. Our resource goes first, so a
/// member is no longer ours.
fn remove_own_rule(claim: &Claim, config: &HaConfig) -> Option<HaChange> {
    let rule = config.node_rule(&claim.ha_name())?;
    config.members(rule).next().is_none().then(|| HaChange::Remove(table(config), rule.id.clone()))
}

/// The change that gives `rule` these members. It fails if anyone has changed any rule since it was
/// read.
fn set_members<'a>(rule: &HaRule, members: impl IntoIterator<Item = &'a str>) -> HaChange {
    let params = (Params::new().with("type", &rule.kind).with("digest", &rule.digest))
        .with("resources", listing(members));
    HaChange::Update(HaTable::Rules, rule.id.clone(), params)
}

fn join(rule: &HaRule, sid: &str, config: &HaConfig) -> Option<HaChange> {
    let is_due = config.has_rules && !rule.resources.contains(sid);
    is_due.then(|| set_members(rule, config.members(rule).chain([sid])))
}

/// Proxmox refuses a rule with one member, or with more members than there are nodes.
fn keep_apart(group: &str, sid: &str, view: &HaView) -> Option<HaChange> {
    let name = format!("capve-apart-{group}");
    let members = view.apart(group);
    if !view.config.has_rules || !(2..=view.nodes.len()).contains(&members.len()) {
        return None;
    }
    match view.config.rule(&name) {
        Some(rule) => (!rule.resources.contains(sid)).then(|| set_members(rule, members)),
        None => Some(negative_rule(name, members)),
    }
}

/// The change that gives a control plane its rule, or takes that away.
fn keep_spread(wanted: &HaSpec, vm: &Vm, view: &HaView) -> Option<HaChange> {
    let name = format!("capve-spread-{}", wanted.spread.as_ref()?);
    match (ha_spread::judge(wanted, vm, view), view.config.rule(&name)) {
        (Spread::Wanted(members), None) => Some(negative_rule(name, members)),
        (Spread::Wanted(members), Some(rule))
            if BTreeSet::from_iter(view.config.members(rule)) != members =>
        {
            Some(set_members(rule, members))
        }
        (Spread::Needless | Spread::Impossible(_), Some(_)) => {
            Some(HaChange::Remove(HaTable::Rules, name))
        }
        _ => None,
    }
}

fn negative_rule(name: String, members: BTreeSet<&str>) -> HaChange {
    let params = Params::new().with("type", "resource-affinity").with("affinity", "negative");
    HaChange::Add(HaTable::Rules, name, params.with("resources", listing(members)))
}
