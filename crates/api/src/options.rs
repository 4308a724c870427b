//! Proxmox settings that most machines leave alone.

use std::collections::BTreeMap;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// The keys that `extraConfig` may have. None touches a VM's identity, its disks or its host's
/// files and devices. A key that Proxmox adds later is refused until it is known not to either.
pub const EXTRA_CONFIG_KEYS: &[&str] = &[
    "agent",
    "allow-ksm",
    "amd-sev",
    "audio0",
    "cpu",
    "cpuunits",
    "hotplug",
    "intel-tdx",
    "keyboard",
    "machine",
    "migrate_downtime",
    "migrate_speed",
    "numa0",
    "numa1",
    "numa2",
    "numa3",
    "numa4",
    "numa5",
    "numa6",
    "numa7",
    "rng0",
    "scsihw",
    "spice_enhancements",
    "startdate",
    "startup",
    "vga",
    "watchdog",
];

/// Further Proxmox settings. One that is not set keeps Proxmox's default, unless another is named.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Options {
    /// Whether the VM has ACPI.
    pub acpi: Option<bool>,
    /// The CPU architecture. Needs the `root@pam` password.
    pub arch: Option<Arch>,
    /// The VM's guaranteed memory, in MiB or with a unit, which ballooning leaves it; 0 turns
    /// ballooning off.
    #[serde(default, deserialize_with = "crate::memory::deserialize")]
    #[schemars(schema_with = "crate::memory::schema::<0>")]
    pub balloon: Option<u32>,
    /// Whether the VM gets the tags `cluster-<name>`, and `control-plane` or `worker`. Default: true.
    pub cluster_tags: Option<bool>,
    /// The host's CPUs that the VM is pinned to, such as `0-3,8`. Needs the `root@pam` password.
    #[schemars(length(max = 1024), regex(pattern = r"^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$"))]
    pub cpu_affinity: Option<String>,
    /// The VM's notes. A line that names this object is added.
    #[schemars(length(max = 7680))]
    pub description: Option<String>,
    /// Keys of Proxmox's VM config with their raw values, such as `watchdog: model=i6300esb`. They
    /// win over other fields. Keys for identity, drives, NICs and access to the host are refused.
    #[schemars(extend("maxProperties" = 32))]
    #[x_kube(validation = Rule::new(format!("self.all(key, key in {EXTRA_CONFIG_KEYS:?})")).message(format!("takes only the keys {}", EXTRA_CONFIG_KEYS.join(", ")).as_str()))]
    pub extra_config: Option<BTreeMap<String, String>>,
    /// The size of huge pages in MiB: 2, 1024, or 0 for any. Needs the `root@pam` password.
    #[x_kube(validation = Rule::new("self in [0, 2, 1024]").message("must be 2, 1024, or 0 for any size"))]
    pub huge_pages: Option<u32>,
    /// Whether huge pages stay allocated after a shutdown. Needs the `root@pam` password.
    pub keep_huge_pages: Option<bool>,
    /// Whether the VM uses hardware virtualization.
    pub kvm: Option<bool>,
    /// Whether the VM's clock shows local time instead of UTC.
    pub local_time: Option<bool>,
    /// The VM's lock. This field is refused: a locked VM can be neither started nor destroyed.
    #[x_kube(validation = Rule::new("false").message("a locked VM can be neither started nor destroyed; remove this field"))]
    pub lock: Option<String>,
    /// Whether the VM has a NUMA topology. Default: only with huge pages, which need one.
    pub numa: Option<bool>,
    /// Whether the VM starts with its Proxmox node. Default: true.
    pub on_boot: Option<bool>,
    /// The guest's operating system. Default: `l26`.
    pub os_type: Option<OsType>,
    /// Whether Proxmox refuses to destroy the VM. Deleting a Machine lifts this, and
    /// deleting a ProxmoxVM does not.
    pub protection: Option<bool>,
    /// Whether the guest may reboot; if not, a reboot turns the VM off.
    pub reboot: Option<bool>,
    /// The VM's weight in automatic ballooning; 0 leaves it out.
    #[schemars(range(max = 50000))]
    pub shares: Option<u32>,
    /// Whether the VM has a USB tablet.
    pub tablet: Option<bool>,
    /// The VM's tags.
    #[schemars(
        length(max = 64),
        inner(length(max = 256), regex(pattern = r"^([a-zA-Z0-9_][a-zA-Z0-9_+.-]*;?)+$"))
    )]
    pub tags: Option<Vec<String>>,
    /// Whether the VM is a template. True is refused: a template cannot run.
    #[x_kube(validation = Rule::new("!self").message("a template cannot run; remove this field"))]
    pub template: Option<bool>,
    /// Whether Proxmox's time drift fix is on.
    pub time_drift_fix: Option<bool>,
    /// How many of the VM's CPUs are plugged in. Default, and for 0: all.
    #[schemars(range(max = 4096))]
    pub vcpus: Option<u32>,
    /// The VM generation ID: a UUID, `1` for a random one, or `0` for none. Needs the `root@pam` password.
    #[serde(rename = "vmGenerationID")]
    #[schemars(regex(pattern = r"^([a-fA-F0-9]{8}(-[a-fA-F0-9]{4}){3}-[a-fA-F0-9]{12}|[01])$"))]
    pub vm_generation_id: Option<String>,
}

/// A CPU architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Arch {
    X86_64,
    Aarch64,
}

/// An operating system, by Proxmox's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum OsType {
    Other,
    Wxp,
    W2k,
    W2k3,
    W2k8,
    Wvista,
    Win7,
    Win8,
    Win10,
    Win11,
    L24,
    L26,
    Solaris,
}
