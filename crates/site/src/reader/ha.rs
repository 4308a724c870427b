//! Reads the HA manager's config, once for all who need it at the same time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use capve_proxmox::{Error, HaConfig};
use capve_scheduler::NodeList;
use capve_vm::HaView;

use super::Reader;
use crate::{
    intervals::{POLL_INTERVAL, SETTINGS_TTL},
    node_states::SiteNodeStates,
};

impl Reader {
    pub async fn ha_config(&self, max_age: Duration) -> Result<Arc<HaConfig>, Error> {
        self.ha.get(max_age, async { self.client.ha_config().await.map(Arc::new) }).await
    }

    pub async fn ha_view(
        &self,
        max_age: Duration,
        states: &SiteNodeStates,
    ) -> Result<HaView, Error> {
        let inventory = self.inventory(SETTINGS_TTL).await?;
        let mut shared_storages = BTreeMap::<_, BTreeSet<_>>::new();
        for entry in inventory.storages.iter().filter(|entry| entry.shared) {
            shared_storages.entry(entry.storage.clone()).or_default().insert(entry.node.clone());
        }
        Ok(HaView {
            nodes: inventory.nodes.iter().map(|entry| entry.node.clone()).collect(),
            shared_storages,
            layout: inventory.ha_layout(states),
            config: self.ha_config(max_age).await?,
        })
    }

    /// The nodes that a member of the group or node rule may start on. `None` if none of that name
    /// is in force.
    pub async fn ha_group(&self, name: &str) -> Result<Option<NodeList>, Error> {
        let HaView { config, nodes, .. } =
            self.ha_view(POLL_INTERVAL, &SiteNodeStates::default()).await?;
        let Some(rule) = config.node_rule(name).filter(|rule| rule.is_in_force()) else {
            return Ok(None);
        };
        let mut allowed = rule.allowed(&nodes);
        let mut title = format!("the HA group {name}");
        // A group that fails back would at once move the VM to its best nodes.
        if !config.has_rules && !rule.nofailback && rule.has_priorities() {
            let inventory = self.inventory(POLL_INTERVAL).await?;
            let is_usable = |node| {
                inventory.node(node).is_some_and(|it| it.is_online() && !it.is_in_maintenance())
            };
            let highest =
                allowed.iter().filter(|(node, _)| is_usable(node)).map(|(_, it)| *it).max();
            allowed.retain(|_, priority| Some(*priority) >= highest);
            title = format!("the highest priority of {title}");
        }
        Ok(Some(NodeList { title, nodes: allowed.into_keys().collect() }))
    }
}
