//! The one mapping from a spec's NICs to Proxmox's `netN` keys.

use capve_api::{
    hardware::{Hardware, NetworkDevice},
    interface::{AddressSource, Interface},
    network::Network,
};
use capve_proxmox::{InvalidValue, PropertyString};
use capve_vm::Nic;

use crate::{
    CommonSpec, SpecError,
    fields::{given, parse},
    hardware::nonzero,
};

/// The NICs that are `listed`, or else the one of the shorthand, with the first one's defaults.
pub fn interfaces(
    listed: &Option<Vec<Interface>>,
    network: &Option<Network>,
    hardware: &Hardware,
) -> Vec<Interface> {
    let network = network.clone().unwrap_or_default();
    let mut devices = listed.clone().unwrap_or_else(|| {
        let config = network.ip_config.unwrap_or_default();
        let mut only = Interface::default();
        only.name = "eth0".to_owned();
        only.link = hardware.network_device.clone().unwrap_or_default();
        only.ipv4 = given(&config.ip).map(|address| source(address, &config.gateway));
        only.ipv6 = given(&config.ip6).map(|address| source(address, &config.gateway6));
        vec![only]
    });
    if let Some(first) = devices.first_mut() {
        if first.ipv4.is_none() && first.ipv6.is_none() {
            first.ipv4 = Some(source("dhcp", &None));
        }
        first.name_servers.get_or_insert_with(|| words(&network.name_server));
        first.search_domains.get_or_insert_with(|| words(&network.search_domain));
    }
    devices
}

fn source(address: &str, gateway: &Option<String>) -> AddressSource {
    let mut source = AddressSource::default();
    source.address = Some(address.to_owned());
    source.gateway = gateway.clone();
    source
}

fn words(list: &Option<String>) -> Vec<String> {
    let words = given(list).unwrap_or_default().split([' ', ',', ';']);
    words.filter(|word| !word.is_empty()).map(String::from).collect()
}

impl CommonSpec {
    /// The name that errors give a NIC's `field`, which the user may have set by its `shorthand`.
    pub(crate) fn nic_field(&self, device: &Interface, field: &str, shorthand: &str) -> String {
        if self.lists_nics {
            format!("networkDevices[{}].{field}", device.name)
        } else {
            shorthand.to_owned()
        }
    }

    pub(crate) fn vm_nics(&self, is_from_template: bool) -> Result<Vec<Nic>, SpecError> {
        let mut nics = Vec::new();
        for (slot, device) in self.nics.iter().enumerate() {
            let field =
                |name| self.nic_field(device, name, &format!("hardware.networkDevice.{name}"));
            let invalid = |problem| SpecError::invalid(&field("bridge or rate"), problem);
            nics.push(Nic {
                name: device.name.clone(),
                slot,
                has_named_mac: false,
                inherits_model: is_from_template && slot == 0 && device.link.model.is_none(),
                settings: settings(&device.link).map_err(invalid)?,
                stated: stated_settings(&device.link).map_err(invalid)?,
                mac: parse(&field("macAddr"), given(&device.link.mac_addr))?,
            });
        }
        Ok(nics)
    }
}

/// The settings that `device` states, with its zeros.
fn stated_settings(device: &NetworkDevice) -> Result<PropertyString, InvalidValue> {
    let mut stated = settings(device)?.without("mtu").without("tag");
    for (name, is_stated) in [
        ("model", device.model.is_some()),
        ("bridge", given(&device.bridge).is_some()),
        ("firewall", device.firewall.is_some()),
    ] {
        if !is_stated {
            stated = stated.without(name);
        }
    }
    stated.with("mtu", device.mtu)?.with("tag", device.tag)
}

fn settings(device: &NetworkDevice) -> Result<PropertyString, InvalidValue> {
    let trunks = Vec::from_iter(device.trunks.iter().flatten().map(u32::to_string));
    PropertyString::new()
        .with("model", device.model.map_or("virtio", <&str>::from))?
        .with("bridge", given(&device.bridge).unwrap_or("vmbr0"))?
        .with("firewall", device.firewall.unwrap_or(true))?
        .with("link_down", device.link_down)?
        .with("mtu", nonzero(device.mtu))?
        .with("queues", device.queues)?
        .with("rate", given(&device.rate).map(|rate| rate.trim_end_matches('.')))?
        .with("tag", nonzero(device.tag))?
        .with("trunks", (!trunks.is_empty()).then(|| trunks.join(";")))
}
