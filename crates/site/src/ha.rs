//! Reads the HA manager's config, once for all who need it at the same time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use capve_proxmox::{Error, HaConfig};
use capve_scheduler::NodeList;
use capve_vm::HaView;

use crate::{Site, site::SETTINGS_LIFE, watch::POLL_INTERVAL};

impl Site {
    async fn ha_config(&self, max_age: Duration) -> Result<Arc<HaConfig>, Error> {
        self.ha.get(max_age, async { self.client.ha_config().await.map(Arc::new) }).await
    }

    pub(crate) async fn ha_view(&self, max_age: Duration) -> Result<HaView, Error> {
        let inventory = self.inventory(SETTINGS_LIFE).await?;
        let mut shared_storages = BTreeMap::<_, BTreeSet<_>>::new();
        for entry in inventory.storages.iter().filter(|entry| entry.shared) {
            shared_storages.entry(entry.storage.clone()).or_default().insert(entry.node.clone());
        }
        Ok(HaView {
            nodes: inventory.nodes.iter().map(|entry| entry.node.clone()).collect(),
            shared_storages,
            config: self.ha_config(max_age).await?,
        })
    }

    /// `None` if there is no such group or node rule.
    pub async fn ha_group(&self, name: &str) -> Result<Option<NodeList>, Error> {
        let config = self.ha_config(POLL_INTERVAL).await?;
        let title = format!("the HA group {name}");
        Ok(config.node_rule(name).map(|rule| NodeList { title, nodes: rule.nodes() }))
    }
}
