//! The keys of a VM config: what each may hold, and who may set it.

use crate::{
    model::{property::NIC_MODELS, vm::family},
    schema::{
        COUNT, DNS_NAME, Declared,
        Kind::{
            self, Bool, Format, Integer, MaxLength, Number, OneOf, Pattern, Properties, Required,
            Text,
        },
    },
};

pub struct Key {
    pub kind: Kind,
    /// The privilege that sets it; `None` for `root@pam` alone (`check_vm_modify_config_perm`).
    pub privilege: Option<&'static str>,
}

/// The privilege for cloud-init keys, which `VM.Config.Network` may set too.
pub const CLOUD_INIT: &str = "VM.Config.Cloudinit";

const POSITIVE: Kind = Integer(1, i64::MAX);
const UUID: &str = "[a-fA-F0-9]{8}(-[a-fA-F0-9]{4}){3}-[a-fA-F0-9]{12}";
const BASE64: Kind = Pattern("[A-Za-z0-9+/]+={0,2}");
const MAC: Kind = Format(
    "(?i)[a-f0-9][02468ace](:[a-f0-9]{2}){5}",
    "value does not look like a valid unicast MAC address",
);

const FILE: (&str, Kind) = ("file", Required(&Text));
pub const FORMAT: (&str, Kind) = ("format", OneOf(&["raw", "qcow2", "vmdk"]));
const SIZE: (&str, Kind) = ("size", Pattern(r"\d+(\.\d+)?[KMGT]?"));
const EFI_DISK: Kind = Properties(
    Some("file"),
    &[
        FILE,
        FORMAT,
        SIZE,
        ("import-from", Text),
        ("efitype", OneOf(&["2m", "4m"])),
        ("pre-enrolled-keys", Bool),
    ],
);
const TPM_STATE: Kind = Properties(
    Some("file"),
    &[FILE, SIZE, ("import-from", Text), ("version", OneOf(&["v1.2", "v2.0"]))],
);
const PCI_DEVICE: Kind = Properties(
    Some("host"),
    &[
        ("host", Text),
        ("mapping", Text),
        ("mdev", Text),
        ("pcie", Bool),
        ("rombar", Bool),
        ("x-vga", Bool),
    ],
);
const DRIVE: Kind = Properties(
    Some("file"),
    &[
        FILE,
        ("aio", OneOf(&["native", "threads", "io_uring"])),
        ("backup", Bool),
        ("cache", OneOf(&["none", "writethrough", "writeback", "unsafe", "directsync"])),
        ("discard", OneOf(&["ignore", "on"])),
        FORMAT,
        ("import-from", Text),
        ("iothread", Bool),
        ("media", OneOf(&["cdrom", "disk"])),
        ("replicate", Bool),
        ("serial", MaxLength(60)),
        SIZE,
        ("ssd", Bool),
        ("wwn", Pattern("0x[0-9a-fA-F]{16}")),
    ],
);
const NIC: Kind = Properties(
    Some("model"),
    &[
        ("model", Required(&OneOf(NIC_MODELS))),
        ("bridge", Format(r"[-_.a-zA-Z0-9]+", "invalid bridge ID")),
        ("firewall", Bool),
        ("link_down", Bool),
        ("macaddr", MAC),
        ("mtu", Integer(1, 65520)),
        ("queues", Integer(0, 64)),
        ("rate", Number(0.0, f64::MAX)),
        ("tag", Integer(1, 4094)),
        ("trunks", Pattern(r"\d+(-\d+)?(;\d+(-\d+)?)*")),
    ],
);

const CPU: Declared = &[
    ("cores", POSITIVE),
    ("cpu", Properties(Some("cputype"), &[("cputype", Text), ("flags", Text), ("hidden", Bool)])),
    ("cpulimit", Number(0.0, 128.0)),
    ("cpuunits", Integer(1, 262_144)),
    ("numa", Bool),
    ("sockets", POSITIVE),
    ("vcpus", POSITIVE),
];
const MEMORY: Declared = &[
    ("balloon", COUNT),
    ("memory", Properties(Some("current"), &[("current", Integer(16, 1 << 40))])),
    ("shares", Integer(0, 50_000)),
];
const HARDWARE: Declared = &[
    ("acpi", Bool),
    ("hotplug", Text),
    ("kvm", Bool),
    ("machine", Pattern(r"pc|q35|virt|pc-(i440fx|q35)-\d+(\.\d+)+(\+pve\d+)?")),
    (
        "scsihw",
        OneOf(&["lsi", "lsi53c810", "virtio-scsi-pci", "virtio-scsi-single", "megasas", "pvscsi"]),
    ),
    (
        "smbios1",
        Properties(
            None,
            &[
                ("uuid", Pattern(UUID)),
                ("base64", Bool),
                ("family", BASE64),
                ("manufacturer", BASE64),
                ("product", BASE64),
                ("serial", BASE64),
                ("sku", BASE64),
                ("version", BASE64),
            ],
        ),
    ),
    ("tablet", Bool),
    (
        "watchdog",
        Properties(Some("model"), &[("model", OneOf(&["i6300esb", "ib700"])), ("action", Text)]),
    ),
    ("vga", OneOf(&["cirrus", "none", "qxl", "serial0", "std", "virtio", "vmware"])),
];
const OPTIONS: Declared = &[
    ("agent", Properties(Some("enabled"), &[("enabled", Bool), ("fstrim_cloned_disks", Bool)])),
    ("bios", OneOf(&["seabios", "ovmf"])),
    ("description", MaxLength(8192)),
    ("keyboard", Text),
    ("localtime", Bool),
    ("name", DNS_NAME),
    ("onboot", Bool),
    ("ostype", Pattern("other|wxp|w2k|w2k3|w2k8|wvista|win7|win8|win10|win11|l24|l26|solaris")),
    ("protection", Bool),
    ("reboot", Bool),
    ("startup", Text),
    ("tags", Format(r"(?i)[;, ]*([a-z0-9_][a-z0-9_+.-]*[;, ]*)*", "invalid characters in tag")),
    ("tdf", Bool),
];
const DISK: Declared = &[
    ("boot", Pattern(r"[acdn]{1,4}|order=[a-z]+\d+(;[a-z]+\d+)*")),
    ("bootdisk", Pattern(r"(ide|sata|scsi|virtio)\d+")),
];
/// A snippet's volume ID, of which only the syntax is checked here.
const SNIPPET: Kind = Format(r"(?i)[a-z][a-z0-9\-_.]*[a-z0-9]:.+", "unable to parse volume ID");
const SEED: Declared = &[
    (
        "cicustom",
        Properties(
            None,
            &[("meta", SNIPPET), ("network", SNIPPET), ("user", SNIPPET), ("vendor", SNIPPET)],
        ),
    ),
    ("cipassword", Text),
    ("citype", OneOf(&["nocloud"])),
    ("ciupgrade", Bool),
    ("ciuser", Text),
    ("nameserver", Text),
    ("searchdomain", Text),
    ("sshkeys", Text),
];
const ROOT_ONLY: Declared = &[
    ("affinity", Text),
    ("arch", OneOf(&["x86_64", "aarch64"])),
    ("args", Text),
    ("hookscript", Text),
    ("hugepages", OneOf(&["any", "2", "1024"])),
    ("keephugepages", Bool),
    ("vmstate", Text),
    (
        "lock",
        Pattern(
            "backup|clone|create|migrate|rollback|snapshot|snapshot-delete|suspending|suspended",
        ),
    ),
    ("vmgenid", Pattern("[a-fA-F0-9]{8}(-[a-fA-F0-9]{4}){3}-[a-fA-F0-9]{12}|[01]")),
];

pub fn find(name: &str) -> Option<Key> {
    let groups = [
        (CPU, Some("VM.Config.CPU")),
        (MEMORY, Some("VM.Config.Memory")),
        (HARDWARE, Some("VM.Config.HWType")),
        (OPTIONS, Some("VM.Config.Options")),
        (DISK, Some("VM.Config.Disk")),
        (SEED, Some(CLOUD_INIT)),
        (ROOT_ONLY, None),
    ];
    let plain = groups.into_iter().find_map(|(group, privilege)| {
        Some(Key { kind: crate::schema::declaration(group, name)?, privilege })
    });
    plain.or_else(|| numbered(name))
}

fn numbered(name: &str) -> Option<Key> {
    let (slots, kind, privilege) = match family(name) {
        "ide" => (4, DRIVE, "VM.Config.Disk"),
        "sata" => (6, DRIVE, "VM.Config.Disk"),
        "scsi" => (31, DRIVE, "VM.Config.Disk"),
        "virtio" => (16, DRIVE, "VM.Config.Disk"),
        "efidisk" => (1, EFI_DISK, "VM.Config.Disk"),
        "tpmstate" => (1, TPM_STATE, "VM.Config.Disk"),
        "hostpci" => (16, PCI_DEVICE, "VM.Config.HWType"),
        "rng" => (
            1,
            Properties(
                Some("source"),
                &[("source", OneOf(&["/dev/urandom", "/dev/random", "/dev/hwrng"]))],
            ),
            "VM.Config.HWType",
        ),
        "unused" => (256, Properties(Some("file"), &[FILE]), "VM.Config.Disk"),
        "net" => (32, NIC, "VM.Config.Network"),
        "ipconfig" => (
            32,
            Properties(None, &[("ip", Text), ("gw", Text), ("ip6", Text), ("gw6", Text)]),
            CLOUD_INIT,
        ),
        "serial" => (4, Pattern("socket|/dev/.+"), "VM.Config.HWType"),
        _ => return None,
    };
    let index: u32 = name[family(name).len()..].parse().ok()?;
    (index < slots).then_some(Key { kind, privilege: Some(privilege) })
}
