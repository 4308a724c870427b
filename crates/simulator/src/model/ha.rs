//! The HA manager's three config files, and the constraints that follow from them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::error::{Result, die};

/// The keys whose values are listed as numbers.
const NUMBERS: [&str; 7] =
    ["auto-rebalance", "disable", "failback", "nofailback", "order", "restricted", "strict"];

pub type Section = BTreeMap<String, String>;

/// One config file: its sections, by ID.
#[derive(Clone, Default)]
pub struct Table(pub BTreeMap<String, Section>);

#[derive(Clone, Default)]
pub struct Ha {
    pub resources: Table,
    pub groups: Table,
    pub rules: Table,
    /// The nodes in the manager's status. It writes none before it has a resource.
    pub known_nodes: usize,
    /// The number of failed starts in a row, for each resource.
    pub failed_starts: BTreeMap<String, u32>,
    pub services: BTreeMap<u32, Service>,
}

/// What the manager remembers of one VM's resource.
#[derive(Clone, Default)]
pub struct Service {
    /// The target of a request to migrate that the manager has not read yet.
    pub requested: Option<String>,
    pub migration: Option<Migration>,
    /// The node that it left for maintenance, and is to go back to.
    pub maintenance_node: Option<String>,
    /// Whether its node is fenced, and no other may take it.
    pub awaits_recovery: bool,
}

/// A migration that the manager has ordered, and not yet seen the end of.
#[derive(Clone)]
pub struct Migration {
    pub source: String,
    pub target: String,
    /// The UPID of its task, once the source has started that.
    pub task: Option<String>,
}

pub fn sid(vmid: u32) -> String {
    format!("vm:{vmid}")
}

fn vmid_of(sid: &str) -> Option<u32> {
    sid.strip_prefix("vm:")?.parse().ok()
}

/// The items of a list, without their priorities if they are nodes.
pub fn items(section: &Section, key: &str) -> BTreeSet<String> {
    let all = section.get(key).into_iter().flat_map(|list| list.split(','));
    let all =
        all.map(|item| if key == "nodes" { item.split(':').next().unwrap_or(item) } else { item });
    all.filter(|item| !item.is_empty()).map(String::from).collect()
}

/// The nodes of a group or rule, each with its priority.
pub fn priorities(section: &Section) -> BTreeMap<&str, i64> {
    let items = section.get("nodes").into_iter().flat_map(|list| list.split(','));
    let parts = items.map(|item| item.split_once(':').unwrap_or((item, "0")));
    parts.map(|(node, priority)| (node, priority.parse().unwrap_or_default())).collect()
}

pub fn is_resource_rule(rule: &Section, affinity: &str) -> bool {
    says(rule, "type", "resource-affinity") && says(rule, "affinity", affinity)
}

pub fn says(section: &Section, key: &str, value: &str) -> bool {
    section.get(key).is_some_and(|own| own == value)
}

impl Table {
    fn digest(&self) -> String {
        hex::encode(&Sha256::digest(format!("{:?}", self.0))[..20])
    }

    pub fn check_digest(&self, digest: Option<&str>) -> Result<()> {
        if digest.is_some_and(|digest| digest != self.digest()) {
            die!("detected modified configuration - file changed by other user? Try again.");
        }
        Ok(())
    }

    /// The sections as the API lists them, each with its ID under `key` and the file's digest.
    pub fn list(&self, key: &str) -> Value {
        let digest = self.digest();
        let entries = self.0.iter().map(|(id, section)| {
            let mut entry = json!(section);
            for (key, value) in section.iter().filter(|(key, _)| NUMBERS.contains(&key.as_str())) {
                entry[key] = json!(value.parse::<u32>().unwrap_or_default());
            }
            (entry[key], entry["digest"]) = (json!(id), json!(digest));
            entry
        });
        entries.collect()
    }
}

impl Ha {
    /// Whether the VM has a resource that is not `ignored` (`vm_is_ha_managed`).
    pub fn manages(&self, vmid: u32) -> bool {
        self.resources.0.get(&sid(vmid)).is_some_and(|it| !says(it, "state", "ignored"))
    }

    /// What `/cluster/resources` shows as a VM's `hastate`.
    pub fn state(&self, sid: &str) -> Option<&str> {
        let wanted = self.resources.0.get(sid)?.get("state").map_or("started", String::as_str);
        Some(match self.services.get(&vmid_of(sid)?) {
            _ if self.failed_starts.get(sid) > Some(&4) => "error",
            Some(service) if service.awaits_recovery => "recovery",
            Some(service) if service.migration.is_some() => "migrate",
            _ => wanted,
        })
    }

    pub fn service(&mut self, vmid: u32) -> &mut Service {
        self.services.entry(vmid).or_default()
    }

    pub fn migration_target(&self, vmid: u32) -> Option<&str> {
        Some(&self.services.get(&vmid)?.migration.as_ref()?.target)
    }

    pub fn check_not_failed(&self, sid: &str) -> Result<()> {
        if self.state(sid) == Some("error") {
            die!("service '{sid}' in error state, must be disabled and fixed first");
        }
        Ok(())
    }

    pub fn request(&mut self, vmid: u32, state: &str) -> Result<()> {
        let sid = sid(vmid);
        self.check_not_failed(&sid)?;
        self.resources.0.entry(sid).and_modify(|it| drop(it.insert("state".into(), state.into())));
        Ok(())
    }

    /// Removes a resource, also from rules, and drops emptied rules (`delete_service_from_config`).
    pub fn remove(&mut self, sid: &str) -> bool {
        self.rules.0.retain(|_, rule| {
            let mut members = items(rule, "resources");
            members.remove(sid);
            rule.insert("resources".into(), Vec::from_iter(members.iter().cloned()).join(","));
            !members.is_empty()
        });
        self.failed_starts.remove(sid);
        self.services.retain(|vmid, _| Some(*vmid) != vmid_of(sid));
        self.resources.0.remove(sid).is_some()
    }

    fn rules_of<'a>(&'a self, sid: &'a str) -> impl Iterator<Item = &'a Section> {
        let in_force = self.rules.0.values().filter(|rule| !says(rule, "disable", "1"));
        in_force.filter(move |rule| items(rule, "resources").contains(sid))
    }

    fn group_of(&self, sid: &str) -> Option<&Section> {
        self.groups.0.get(self.resources.0.get(sid)?.get("group")?)
    }

    /// The priority that its group or node rule gives `node`. `None` if it may not run there. Where
    /// the list is not strict, every other node comes after those in it.
    pub fn priority(&self, sid: &str, node: &str) -> Option<i64> {
        let node_rule = || self.rules_of(sid).find(|rule| rule.contains_key("nodes"));
        let Some(bound) = self.group_of(sid).or_else(node_rule) else { return Some(0) };
        let listed = match priorities(bound).remove(node) {
            found if says(bound, "affinity", "negative") => found.is_none().then_some(0),
            found => found,
        };
        let is_strict = says(bound, "restricted", "1") || says(bound, "strict", "1");
        listed.or((!is_strict).then_some(-1))
    }

    /// Whether a running resource is moved to a node of a higher priority.
    pub fn fails_back(&self, sid: &str) -> bool {
        !self.group_of(sid).is_some_and(|group| says(group, "nofailback", "1"))
            && !self.resources.0.get(sid).is_some_and(|resource| says(resource, "failback", "0"))
    }

    /// The resources that `sid` must be with, or away from.
    pub fn partners(&self, sid: &str, affinity: &str) -> BTreeSet<String> {
        let rules = self.rules_of(sid).filter(|rule| is_resource_rule(rule, affinity));
        rules.flat_map(|rule| items(rule, "resources")).filter(|other| other != sid).collect()
    }
}
