//! The ProxmoxVM that prepares an image for another object.

use capve_api::{
    interface::{AddressSource, Interface},
    vm::ProxmoxVMSpec,
};
use capve_proxmox::NodeName;
use capve_scheduler::Storages;
use capve_vm::{PreparedImage, Source};
use serde_json::{Value, json};

use crate::{CommonSpec, ResolvedFailureDomain, SpecError, fields::given, hardware};

/// A builder has no more than this, and no more than the VM that it works for.
const CPUS: u64 = 2;
const MEMORY_MIB: u64 = 2048;

impl CommonSpec {
    /// The spec of the builder of `image`, which goes where this spec's VM could go in `domain`, or
    /// else to `place`. It has that VM's firmware and networks, and none of its keys or user data.
    pub fn builder(
        &self,
        image: &PreparedImage,
        domain: &ResolvedFailureDomain,
        place: Option<(&NodeName, &Storages)>,
    ) -> Result<ProxmoxVMSpec, SpecError> {
        let mut site = json!(domain.site);
        site["name"] = json!("site");
        site["region"] = Value::Null;
        site["storage"] = json!(domain.site.storage.as_ref().map(|it| json!({"name": it.name})));

        let mut lists = self.node_lists(domain).into_iter().map(|list| list.nodes);
        let nodes = lists.next().map(|first| lists.fold(first, |all, list| &all & &list));
        let storage = self.root_disk()?.storage.map(|id| id.to_string()).or(self.storage.clone());
        let (node, storage) = match place {
            Some((node, storages)) => (Some(node.to_string()), Some(storages.disk.to_string())),
            None => (self.node.clone(), storage),
        };
        let size = hardware::size(&self.hardware);
        let nics = Vec::from_iter(self.nics.iter().enumerate().map(builder_nic));
        let version = image.preparation.kubernetes_version.as_deref();
        let spec = json!({
            "sites": [site],
            "image": original(&image.original),
            "node": node, "storage": storage, "pool": self.pool,
            "placement": {"nodes": nodes.filter(|nodes| !nodes.is_empty())},
            "hardware": {
                "cpu": size.cpus.min(CPUS), "memory": (size.memory.0 >> 20).min(MEMORY_MIB),
                "disk": image.preparation.disk, "cpuType": self.hardware.cpu_type,
                "bios": self.hardware.bios, "machine": self.hardware.machine,
                "secureBoot": self.hardware.secure_boot,
            },
            "options": {"arch": self.options.arch, "kvm": self.options.kvm, "onBoot": false},
            "networkDevices": nics,
            "network": (!self.vrfs.is_empty()).then(|| json!({"vrfs": self.vrfs})),
            "cloudInit": {
                "user": capve_cloudinit::build::user_config(version, &image.preparation.commands),
                "userData": image.preparation.cloud_config,
            },
            "powerState": "Running",
        });
        serde_json::from_value(spec).map_err(|error| SpecError::invalid("image.preparation", error))
    }
}

/// The builder's `image`. It is a copy, as a base of the original would serve no one else.
fn original(source: &Source) -> Value {
    match source {
        Source::Download(image) => json!({
            "url": image.url, "checksum": image.checksum.as_ref().map(|checksum| &checksum.hex),
            "format": image.extension(), "cloneMode": "Full",
        }),
        volume => json!({"volume": volume.to_string(), "cloneMode": "Full"}),
    }
}

/// `nic` without what is its own VM's alone. In place of a static address, the first NIC asks the
/// network for one, and the others have none.
fn builder_nic((index, nic): (usize, &Interface)) -> Interface {
    let mut nic = nic.clone();
    nic.link.mac_addr = None;
    for (source, dynamic) in [(&mut nic.ipv4, "dhcp"), (&mut nic.ipv6, "auto")] {
        let is_static =
            |it: &mut AddressSource| given(&it.address).is_some_and(|text| text.contains('/'));
        if source.take_if(is_static).is_none() {
            continue;
        }
        nic.routes = None;
        nic.routing_policy = None;
        if index == 0 {
            source.insert(AddressSource::default()).address = Some(dynamic.to_owned());
        }
    }
    nic
}
