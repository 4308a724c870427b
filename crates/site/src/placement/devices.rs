//! Counts the PCI devices that each node has, and those that strangers' VMs have taken.

use std::{collections::HashMap, sync::Arc};

use capve_proxmox::{Error, NodeName, Power, VmConfig};
use capve_scheduler::{Devices, Node};

use super::Placer;
use crate::intervals::{POLL_INTERVAL, SETTINGS_TTL};

impl Placer {
    /// Fills in the devices of `nodes`. Those of our own VMs are among the reservations.
    pub async fn count_devices(&self, nodes: &mut [Node]) -> Result<(), Error> {
        self.count_mappings(nodes).await?;
        let taken =
            self.foreign_devices.get(SETTINGS_TTL, self.read_foreign_devices(nodes)).await?;
        for node in nodes {
            let foreign = taken.get(&node.name).into_iter().flatten();
            foreign.for_each(|devices| node.load.take_devices(devices));
        }
        Ok(())
    }

    /// Fills in the devices of `nodes`, as if none were taken.
    pub(crate) async fn count_mappings(&self, nodes: &mut [Node]) -> Result<(), Error> {
        let mappings = self.reader.mappings().await?;
        let held = self.reader.permissions().await?;
        for node in nodes.iter_mut() {
            let usable = mappings.iter().filter(|mapping| {
                held.allows(&format!("/mapping/pci/{}", mapping.id), "Mapping.Use")
            });
            let counts =
                usable.map(|mapping| (mapping.id.clone(), mapping.devices_on(&node.name).count()));
            node.devices = counts.filter(|(_, count)| *count > 0).collect();
        }
        Ok(())
    }

    /// Reads the devices that other VMs hold. Only a config shows those, so each VM that runs on a
    /// node with devices is read.
    async fn read_foreign_devices(
        &self,
        nodes: &[Node],
    ) -> Result<Arc<HashMap<NodeName, Vec<Devices>>>, Error> {
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let mappings = self.reader.mappings().await?;
        let site = self.reader.status(SETTINGS_TTL).await?.site;
        let mut taken = HashMap::<_, Vec<Devices>>::new();
        let strangers = inventory.vms.values().filter(|vm| {
            vm.power() != Some(Power::Stopped)
                && nodes.iter().any(|node| {
                    node.name == vm.node && node.unavailable.is_none() && !node.devices.is_empty()
                })
                && !self.shared.reservations.with(site, |reserved| reserved.ledger().holds(vm.vmid))
        });
        for vm in strangers {
            let config = self
                .reader
                .unresponsive_nodes
                .ask(&vm.node, self.reader.config_unless_gone(vm))
                .await;
            // Whatever a VM that cannot be read has, it may not be promised to another.
            let Ok(config) = config else {
                let host = nodes.iter().filter(|node| node.name == vm.node);
                taken.insert(vm.node.clone(), host.map(|node| node.devices.clone()).collect());
                continue;
            };
            for device in config.iter().flat_map(VmConfig::pci_devices) {
                let sources = mappings.iter().filter(|mapping| mapping.provides(&vm.node, &device));
                let whole = usize::from(device.get("mdev").is_none());
                taken
                    .entry(vm.node.clone())
                    .or_default()
                    .push(sources.map(|mapping| (mapping.id.clone(), whole)).collect());
            }
        }
        Ok(taken.into())
    }
}
