//! Resource mappings: the names by which a token may pass a host's devices through.

use serde::Deserialize;

use crate::{Client, Error, NodeName, PropertyString, Route, client::Call};

/// Interchangeable PCI devices, on any number of nodes.
#[derive(Clone, Debug, Deserialize)]
pub struct PciMapping {
    pub id: String,
    /// A property string for each device.
    #[serde(default)]
    map: Vec<String>,
}

impl PciMapping {
    pub fn devices_on(&self, node: &NodeName) -> usize {
        let devices = self.map.iter().map(|device| PropertyString::parse(device, ""));
        devices.filter(|device| device.get("node") == Some(node.as_str())).count()
    }
}

impl Client {
    /// Those that the caller may see.
    pub async fn pci_mappings(&self) -> Result<Vec<PciMapping>, Error> {
        self.send(Call::new(Route::PciMappings)).await
    }
}
