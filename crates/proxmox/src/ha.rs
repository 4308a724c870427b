//! Calls about the HA manager's resources, groups and rules.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Deserializer};

use crate::{Client, Error, NodeName, Params, Route, VmId, client::Call, lenient};

/// All that the HA manager has been told.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HaConfig {
    pub resources: Vec<HaResource>,
    /// Whether rules have replaced groups, as on any installation of 9 that has been upgraded in full.
    pub has_rules: bool,
    /// The rules, or else the groups.
    pub rules: Vec<HaRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HaResource {
    pub sid: String,
    pub comment: String,
    pub group: Option<String>,
    pub state: Option<String>,
}

/// A rule or a group.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HaRule {
    #[serde(alias = "rule", alias = "group")]
    pub id: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// A group lists none: its members name it.
    #[serde(deserialize_with = "list")]
    pub resources: BTreeSet<String>,
    /// Each may have a priority, as in `pve1:2`.
    #[serde(deserialize_with = "list")]
    nodes: BTreeSet<String>,
    /// `negative` turns a node rule's list into the nodes to avoid.
    affinity: String,
    /// Whether a group's members stay where they are after a failover. With rules, each resource
    /// says so itself.
    #[serde(deserialize_with = "lenient::flag")]
    pub nofailback: bool,
    #[serde(deserialize_with = "lenient::flag")]
    disable: bool,
    /// Proxmox ignores a rule that is in conflict with others.
    errors: Option<serde_json::Value>,
    /// The digest of the whole file.
    pub digest: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HaTable {
    Resources,
    Groups,
    Rules,
}

/// A change to the entry `id`.
#[derive(Clone, Debug, PartialEq)]
pub enum HaChange {
    Add(HaTable, String, Params),
    /// An update of a group or a rule.
    Update(HaTable, String, Params),
    /// A resource's removal leaves its VM as it is, and takes it out of its rules.
    Remove(HaTable, String),
}

fn list<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<String>, D::Error> {
    let text = String::deserialize(input)?;
    Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect())
}

impl VmId {
    /// The name of its HA resource.
    pub fn sid(self) -> String {
        format!("vm:{self}")
    }
}

impl HaResource {
    /// Whether the HA manager is to keep its VM running, which is the default.
    pub fn is_started(&self) -> bool {
        matches!(self.state.as_deref(), None | Some("started" | "enabled"))
    }

    pub fn is_suspended(&self) -> bool {
        matches!(self.state.as_deref(), Some("disabled" | "ignored"))
    }
}

impl HaRule {
    /// The nodes that it lists, each with its priority.
    fn priorities(&self) -> BTreeMap<NodeName, u32> {
        let parts = self.nodes.iter().map(|node| node.split_once(':').unwrap_or((node, "0")));
        parts
            .filter_map(|(node, priority)| Some((node.parse().ok()?, priority.parse().ok()?)))
            .collect()
    }

    /// The nodes that it lists.
    pub fn nodes(&self) -> BTreeSet<NodeName> {
        self.priorities().into_keys().collect()
    }

    /// The nodes among `all` that the rule sends its members to, each with its priority.
    pub fn allowed(&self, all: &BTreeSet<NodeName>) -> BTreeMap<NodeName, u32> {
        match self.affinity.as_str() {
            "negative" => all.difference(&self.nodes()).map(|node| (node.clone(), 0)).collect(),
            _ => self.priorities(),
        }
    }

    pub fn has_priorities(&self) -> bool {
        BTreeSet::from_iter(self.priorities().into_values()).len() > 1
    }

    /// Whether it keeps its members on one node.
    pub fn keeps_together(&self) -> bool {
        !self.is_about_nodes() && self.affinity == "positive"
    }

    pub fn is_in_force(&self) -> bool {
        !self.disable && self.errors.is_none()
    }

    pub fn is_about_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }
}

impl HaConfig {
    pub fn resource(&self, sid: &str) -> Option<&HaResource> {
        self.resources.iter().find(|resource| resource.sid == sid)
    }

    pub fn rule(&self, id: &str) -> Option<&HaRule> {
        self.rules.iter().find(|rule| rule.id == id)
    }

    /// The group or node affinity rule `name`. An upgrade to 9 puts a prefix before a group's name.
    pub fn node_rule(&self, name: &str) -> Option<&HaRule> {
        let named = self.rule(name).or_else(|| self.rule(&format!("ha-group-{name}")));
        named.filter(|rule| rule.is_about_nodes())
    }

    /// A resource can be in only one.
    pub fn node_rule_of(&self, sid: &str) -> Option<&HaRule> {
        let mut in_force = self.rules.iter().filter(|rule| rule.is_in_force());
        in_force.find(|rule| rule.is_about_nodes() && rule.resources.contains(sid))
    }

    /// A rule may still list a resource that is gone.
    pub fn members<'a>(&'a self, rule: &'a HaRule) -> impl Iterator<Item = &'a str> {
        let members = self.resources.iter().filter(|resource| {
            rule.resources.contains(&resource.sid) || resource.group.as_ref() == Some(&rule.id)
        });
        members.map(|resource| resource.sid.as_str())
    }
}

impl Client {
    pub async fn ha_config(&self) -> Result<HaConfig, Error> {
        let (has_rules, rules) = match self.send(Call::new(Route::HaGroups)).await {
            Ok(groups) => (false, groups),
            Err(refusal @ Error::Failed { .. }) => match self.send(Call::new(Route::HaRules)).await
            {
                Err(Error::Failed { status: 501, .. }) => return Err(refusal),
                rules => (true, rules?),
            },
            Err(error) => return Err(error),
        };
        // Last, so that no member of a rule is too new to be among them.
        Ok(HaConfig {
            has_rules,
            rules,
            resources: self.send(Call::new(Route::HaResources)).await?,
        })
    }

    /// A release from before 9.2 does not know `auto-rebalance`, and is asked again without it.
    pub async fn change_ha(&self, change: &HaChange) -> Result<(), Error> {
        match (self.send_ha_change(change).await, change) {
            (Err(Error::InvalidParameters(errors)), HaChange::Add(table, id, params))
                if errors.contains_key("auto-rebalance") =>
            {
                let params = params.clone().without("auto-rebalance");
                self.send_ha_change(&HaChange::Add(*table, id.clone(), params)).await
            }
            (result, _) => result,
        }
    }

    async fn send_ha_change(&self, change: &HaChange) -> Result<(), Error> {
        use HaTable::{Groups, Resources, Rules};
        let call = match change.clone() {
            HaChange::Add(table, id, params) => {
                let (route, key) = match table {
                    Resources => (Route::AddHaResource, "sid"),
                    Groups => (Route::AddHaGroup, "group"),
                    Rules => (Route::AddHaRule, "rule"),
                };
                Call::new(route).params(&params.with(key, id))
            }
            HaChange::Update(Groups, id, params) => {
                Call::new(Route::UpdateHaGroup).path("{group}", id).params(&params)
            }
            HaChange::Update(_, id, params) => {
                Call::new(Route::UpdateHaRule).path("{rule}", id).params(&params)
            }
            HaChange::Remove(Resources, id) => Call::new(Route::RemoveHaResource).path("{sid}", id),
            HaChange::Remove(Groups, id) => Call::new(Route::RemoveHaGroup).path("{group}", id),
            HaChange::Remove(Rules, id) => Call::new(Route::RemoveHaRule).path("{rule}", id),
        };
        self.send(call).await
    }
}
