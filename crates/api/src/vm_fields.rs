//! The fields that the specs of a ProxmoxMachine and of a ProxmoxVM share.

/// Declares a spec that has the shared fields besides its own. A flattened struct would give the
/// same CRD, but programs would have to reach these fields through it.
macro_rules! with_vm_fields {
    ($(#[$($attribute:tt)*])* pub struct $name:ident { $($own:tt)* }) => {
        $(#[$($attribute)*])*
        #[x_kube(validation = Rule::new("!has(self.networkDevices) || !((has(self.hardware) && has(self.hardware.networkDevice)) || (has(self.network) && has(self.network.ipConfig)))").message("replaces hardware.networkDevice and network.ipConfig; remove those").field_path(".networkDevices"))]
        #[x_kube(validation = Rule::new("!has(self.disks) || !has(self.hardware) || !has(self.hardware.disk) || self.disks.all(disk, disk.name != 'root' || !has(disk.size))").message("is shorthand for the size of the disk named root; give only one").field_path(".hardware.disk"))]
        pub struct $name {
            $($own)*
            /// The Proxmox node to create the VM on. Default: the scheduler's choice. `status.node` tells
            /// where the VM is now.
            #[schemars(length(max = 63), regex(pattern = r"^([a-zA-Z0-9][a-zA-Z0-9-]*)?$"))]
            pub node: Option<String>,
            /// The VMID to create the VM with; the object waits while it is taken. Default, and for 0:
            /// the scheduler's choice.
            #[serde(rename = "vmID")]
            #[x_kube(validation = Rule::new("self == 0 || (self >= 100 && self <= 999999999)").message("must be from 100 to 999999999"))]
            #[x_kube(validation = Rule::new("self != 9999").message("9999 owns the volumes of the Proxmox CSI driver; choose another"))]
            pub vm_id: Option<u32>,
            /// The storage to create the root disk on, unless that names one. Default: the `diskStorage`
            /// of the ProxmoxCluster or the site.
            #[schemars(length(max = 128), regex(pattern = r"^([a-zA-Z][a-zA-Z0-9._-]*[a-zA-Z0-9])?$"))]
            pub storage: Option<String>,
            /// The resource pool to create the VM in; it must exist. Default: the `pool` of the
            /// ProxmoxCluster or the site.
            #[schemars(length(max = 128), regex(pattern = crate::site::POOL_NAME))]
            pub pool: Option<String>,
            /// The nodes that the VM may go to, and the VMs that it is to be with or away from.
            pub placement: Option<crate::placement::Placement>,
            /// Enrolment in Proxmox's HA manager. Default: none.
            pub high_availability: Option<crate::placement::HighAvailability>,
            /// CPU, memory, disk and NIC.
            pub hardware: Option<crate::hardware::Hardware>,
            /// The guest's addresses and resolver, as they are set at its first boot. Default: DHCP for IPv4.
            pub network: Option<crate::network::Network>,
            /// The NICs, from `net0` on. Each is known by its name, and keeps its slot and MAC address.
            /// `hardware.networkDevice` and `network.ipConfig` are shorthand for one that is named `eth0`.
            #[schemars(length(min = 1, max = 16))]
            #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
            pub network_devices: Option<Vec<crate::interface::Interface>>,
            /// Public keys for the image's default user, at the first boot; with Ignition, for `core`.
            #[schemars(length(max = 64), inner(length(min = 1, max = 16384)))]
            pub ssh_authorized_keys: Option<Vec<String>>,
            /// Further Proxmox settings.
            pub options: Option<crate::options::Options>,
        }
    };
}

pub(crate) use with_vm_fields;
