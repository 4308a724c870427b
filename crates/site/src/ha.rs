//! Reads the HA manager's config, once for all who need it at the same time.

use std::{sync::Arc, time::Duration};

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
        let shared = inventory.storages.iter().filter(|entry| entry.shared);
        Ok(HaView {
            nodes: inventory.nodes.iter().map(|entry| entry.node.clone()).collect(),
            shared_storages: shared.map(|entry| entry.storage.clone()).collect(),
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
