//! The HA manager's three config files, and the constraints that follow from them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::error::{Result, die};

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
    /// For each resource, how many times in a row it has been started in vain.
    pub failed_starts: BTreeMap<String, u32>,
}

pub fn sid(vmid: u32) -> String {
    format!("vm:{vmid}")
}

/// The items of a list, without their priorities if they are nodes.
pub fn items(section: &Section, key: &str) -> BTreeSet<String> {
    let all = section.get(key).into_iter().flat_map(|list| list.split(','));
    let all =
        all.map(|item| if key == "nodes" { item.split(':').next().unwrap_or(item) } else { item });
    all.filter(|item| !item.is_empty()).map(String::from).collect()
}

fn says(section: &Section, key: &str, value: &str) -> bool {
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

    /// Each section has its ID under `key`, and the digest of the whole file.
    pub fn list(&self, key: &str) -> Value {
        let digest = self.digest();
        let entries = self.0.iter().map(|(id, section)| {
            let mut entry = json!(section);
            (entry[key], entry["digest"]) = (json!(id), json!(digest));
            entry
        });
        entries.collect()
    }
}

impl Ha {
    /// A resource in the state `ignored` is as good as none (`vm_is_ha_managed`).
    pub fn manages(&self, vmid: u32) -> bool {
        self.resources.0.get(&sid(vmid)).is_some_and(|it| !says(it, "state", "ignored"))
    }

    /// What `/cluster/resources` shows as a VM's `hastate`.
    pub fn state(&self, sid: &str) -> Option<&str> {
        let wanted = self.resources.0.get(sid)?.get("state").map_or("started", String::as_str);
        Some(if self.failed_starts.get(sid) > Some(&4) { "error" } else { wanted })
    }

    pub fn request(&mut self, vmid: u32, state: &str) -> Result<()> {
        let sid = sid(vmid);
        if self.state(&sid) == Some("error") {
            die!("service '{sid}' in error state, must be disabled and fixed first");
        }
        self.resources.0.entry(sid).and_modify(|it| drop(it.insert("state".into(), state.into())));
        Ok(())
    }

    /// Also from its rules, and a rule that it empties goes too (`delete_service_from_config`).
    pub fn remove(&mut self, sid: &str) -> bool {
        self.rules.0.retain(|_, rule| {
            let mut members = items(rule, "resources");
            members.remove(sid);
            rule.insert("resources".into(), Vec::from_iter(members.iter().cloned()).join(","));
            !members.is_empty()
        });
        self.failed_starts.remove(sid);
        self.resources.0.remove(sid).is_some()
    }

    fn rules_of<'a>(&'a self, sid: &'a str) -> impl Iterator<Item = &'a Section> {
        self.rules.0.values().filter(move |rule| items(rule, "resources").contains(sid))
    }

    /// The nodes of its group or node rule, and whether it may be on no others.
    pub fn nodes_of(&self, sid: &str) -> Option<(BTreeSet<String>, bool)> {
        let group = self.resources.0.get(sid)?.get("group").and_then(|id| self.groups.0.get(id));
        let bound = group.or(self.rules_of(sid).find(|rule| rule.contains_key("nodes")))?;
        Some((items(bound, "nodes"), says(bound, "restricted", "1") || says(bound, "strict", "1")))
    }

    /// The resources that it must be with, or away from.
    pub fn partners(&self, sid: &str, affinity: &str) -> BTreeSet<String> {
        let rules = self.rules_of(sid).filter(|rule| says(rule, "affinity", affinity));
        rules.flat_map(|rule| items(rule, "resources")).filter(|other| other != sid).collect()
    }

    /// What is wrong with the rule `id` among the others (`PVE::HA::Rules::check_feasibility`).
    pub fn conflict(&self, id: &str) -> Option<String> {
        let rule = self.rules.0.get(id)?;
        let members = items(rule, "resources");
        if rule.contains_key("nodes") {
            let is_taken = |sid: &&String| {
                self.rules_of(sid).filter(|it| it.contains_key("nodes")).count() > 1
            };
            let sid = members.iter().find(is_taken)?;
            return Some(format!("resource '{sid}' is already used in another node affinity rule"));
        }
        let is_negative = says(rule, "affinity", "negative");
        let opposite = if is_negative { "positive" } else { "negative" };
        let bounds: Option<Vec<_>> = members.iter().map(|sid| self.nodes_of(sid)).collect();
        let room =
            bounds.map(|all| BTreeSet::from_iter(all.into_iter().flat_map(|(nodes, _)| nodes)));
        Some(if members.len() < 2 {
            "rule is ineffective as there are less than two resources".to_owned()
        } else if is_negative && members.len() > self.known_nodes {
            "rule defines more resources than available nodes".to_owned()
        } else if is_negative && room.is_some_and(|nodes| nodes.len() < members.len()) {
            "two or more resources are restricted to less nodes than available to the resources"
                .to_owned()
        } else if members.iter().any(|sid| !self.partners(sid, opposite).is_disjoint(&members)) {
            format!("rule shares two or more resources with a {opposite} resource affinity rule")
        } else {
            return None;
        })
    }
}
