//! A machine's virtual hardware.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// CPU, memory, disk and NIC. Defaults are applied when the VM is created, and are not written here.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Hardware {
    /// Cores per socket. Default: 2.
    #[schemars(range(min = 1, max = 4096))]
    pub cpu: Option<u32>,
    /// CPU sockets. Default: 1.
    #[schemars(range(min = 1, max = 64))]
    pub sockets: Option<u32>,
    /// The CPU model, such as `host`. Default: the template's, or `x86-64-v2-AES`.
    #[schemars(length(max = 128), regex(pattern = r"^[a-zA-Z0-9_.+-]*$"))]
    pub cpu_type: Option<String>,
    /// How many CPUs' worth of time the VM may use. Default, and for 0: no limit.
    #[schemars(range(max = 128))]
    pub cpu_limit: Option<u32>,
    /// Memory, as a number of MiB or with a unit, such as `8Gi`. Every unit is binary, so `8G` is
    /// the same. A machine that is to be a Node needs 512 MiB or more. Default: 4096.
    #[serde(default, deserialize_with = "crate::memory::deserialize")]
    #[schemars(schema_with = "crate::memory::schema::<16>")]
    pub memory: Option<u32>,
    /// The root disk's size in binary units, such as `50G` or `50Gi`; `+10G` adds to the image's
    /// size. An image that is larger keeps its size, and an event says so. Default: `50G`.
    #[schemars(length(max = 24))]
    #[x_kube(validation = Rule::new("self.matches('^[+]?([0-9]+([.][0-9]+)? ?[KMGTkmgt][iI]?[bB]?|[0-9]{7,}([.][0-9]+)?)$') || self == '+0'").message("must be a size with a unit, such as 50G or +10G"))]
    pub disk: Option<String>,
    /// The firmware; `ovmf` is UEFI, and comes with an EFI disk. Default: the template's, or `seabios`;
    /// for ARM, `ovmf`.
    pub bios: Option<Bios>,
    /// The machine type, such as `q35` or `pc-q35-9.0`. Default: the template's, or Proxmox's.
    #[schemars(
        length(max = 40),
        regex(
            pattern = r"^(pc|q35|virt|(pc|pc-i440fx|pc-q35|virt)-[0-9]+(\.[0-9]+)+(\+pve[0-9]+)?)$"
        )
    )]
    pub machine: Option<String>,
    /// Whether the firmware starts only signed systems. It needs UEFI, and makes that the default.
    /// Default: the template's, or false.
    pub secure_boot: Option<bool>,
    /// Whether the VM has a TPM 2.0. Default: the template's, or false.
    pub tpm: Option<bool>,
    /// Devices of the host, such as GPUs. The machine goes to a node where they are free.
    #[schemars(length(max = 16))]
    pub pci_devices: Option<Vec<PciDevice>>,
    /// The NIC.
    pub network_device: Option<NetworkDevice>,
}

/// A PCI device of the host that is passed through to the VM.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PciDevice {
    /// The name of a PCI resource mapping in Proxmox.
    #[schemars(length(max = 128), regex(pattern = r"^[a-zA-Z][a-zA-Z0-9_-]+$"))]
    pub mapping: String,
    /// A type of mediated device, such as `nvidia-63`, for a share of the device. Default: all of it.
    #[schemars(length(max = 128), regex(pattern = r"^[a-zA-Z0-9_-]+$"))]
    pub mdev: Option<String>,
    /// Whether the guest sees a PCI Express device, which needs machine type `q35`. Default: false.
    pub pcie: Option<bool>,
    /// Whether the guest sees the device's ROM. Default: true.
    pub rom_bar: Option<bool>,
    /// The device's resource name on a Node, such as `nvidia.com/gpu`. A machine template counts it
    /// in its capacity, for the autoscaler. Default: none.
    #[schemars(
        length(max = 253),
        regex(pattern = r"^[a-z0-9][a-z0-9.-]*/[a-zA-Z0-9][a-zA-Z0-9._-]*$")
    )]
    pub resource_name: Option<String>,
}

/// A VM's firmware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Bios {
    Seabios,
    Ovmf,
}

/// A NIC and the link that it is on.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NetworkDevice {
    /// The device that the guest sees. Default: `virtio`.
    pub model: Option<NicModel>,
    /// A bridge or SDN vnet. Default: `vmbr0`.
    #[schemars(length(max = 64), regex(pattern = r"^[a-zA-Z0-9_.-]+$"))]
    pub bridge: Option<String>,
    /// Whether Proxmox's firewall may filter this NIC. Default: true.
    pub firewall: Option<bool>,
    /// Whether the cable is unplugged. Default: false.
    pub link_down: Option<bool>,
    /// A unicast MAC address. Default: a local one that follows from the provider ID.
    #[schemars(length(max = 17))]
    #[x_kube(validation = Rule::new("self.matches('^([0-9a-fA-F][02468aceACE]([:-][0-9a-fA-F]{2}){5})?$')").message("must be a unicast MAC address such as 02:00:00:12:34:56"))]
    pub mac_addr: Option<String>,
    /// The MTU of the NIC and in the guest; 1 takes the bridge's. Default, and for 0: Proxmox's choice.
    #[x_kube(validation = Rule::new("self in [0, 1] || (self >= 576 && self <= 65520)").message("must be from 576 to 65520, or 1 for the bridge's MTU"))]
    pub mtu: Option<u32>,
    /// The number of packet queues. Default: one.
    #[schemars(range(max = 64))]
    pub queues: Option<u32>,
    /// A rate limit in megabytes per second, such as `12.5`. Default: none.
    #[schemars(length(max = 24), regex(pattern = r"^[0-9]+(\.[0-9]*)?$"))]
    pub rate: Option<String>,
    /// The VLAN. Default, and for 0: untagged.
    #[schemars(range(max = 4094))]
    pub tag: Option<u32>,
    /// The VLANs that pass through to the guest.
    #[schemars(length(max = 4094), inner(range(min = 1, max = 4094)))]
    pub trunks: Option<Vec<u32>>,
}

/// A kind of NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum NicModel {
    E1000,
    Virtio,
    Rtl8139,
    Vmxnet3,
}
