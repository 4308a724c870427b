//! Compares values as Proxmox reads them, whichever way they are written.

use std::collections::BTreeMap;

use capve_proxmox::{PropertyString, VmConfig};

/// What a key that is not set stands for.
const DEFAULTS: [(&str, &str); 12] = [
    ("acpi", "1"),
    ("agent", "0"),
    ("bios", "seabios"),
    ("cores", "1"),
    ("cpulimit", "0"),
    ("kvm", "1"),
    ("numa", "0"),
    ("onboot", "0"),
    ("protection", "0"),
    ("reboot", "1"),
    ("sockets", "1"),
    ("tablet", "1"),
];

/// The name of the one value that a key's property string may give with none.
fn default_property(key: &str) -> &'static str {
    match key {
        "agent" => "enabled",
        "cpu" => "cputype",
        "machine" | "vga" => "type",
        _ if key.starts_with("hostpci") => "host",
        "memory" => "current",
        "rng0" => "source",
        "startup" => "order",
        "watchdog" => "model",
        _ => "",
    }
}

pub fn normal(value: &str) -> String {
    match value {
        "on" | "yes" | "true" => "1".to_owned(),
        "off" | "no" | "false" => "0".to_owned(),
        _ => value.parse::<f64>().map_or(value.to_owned(), |number| number.to_string()),
    }
}

fn properties(text: &str, default: &str) -> BTreeMap<String, String> {
    let all = PropertyString::parse(text, default);
    // A list of plain words, such as `hotplug`, has no order.
    let named = all.iter().map(|(name, value)| match name {
        "" => (normal(value), String::new()),
        _ => (name.to_owned(), normal(value)),
    });
    named.collect()
}

pub fn are_equal(key: &str, wanted: &str, config: &VmConfig) -> bool {
    let default = || DEFAULTS.iter().find(|(known, _)| *known == key).map(|(_, value)| *value);
    // A VM with no `arch` has that of its node, which was chosen for it.
    let Some(present) = config.get(key).or_else(default) else { return key == "arch" };
    // Proxmox pins a Windows guest's machine type to a version.
    let is_pinned = key == "machine"
        && config.get("ostype").is_some_and(|system| system.starts_with('w'))
        && present.starts_with(&format!("pc-{}-", if wanted == "pc" { "i440fx" } else { wanted }));
    let read = |text| {
        if key == "name" {
            [(text, "")].map(owned).into()
        } else {
            properties(text, default_property(key))
        }
    };
    let is_capped =
        key == "cpuunits" && present == "10000" && wanted.parse().is_ok_and(|it: u32| it > 10_000);
    is_pinned || is_capped || read(wanted) == read(present)
}

/// The `present` value of `key`, changed only in the properties that `wanted` states.
pub fn overlay(key: &str, wanted: &str, present: &str) -> String {
    let default = default_property(key);
    let stated = PropertyString::parse(wanted, default);
    let mut others = PropertyString::parse(present, default);
    // A device is named by its address or by a mapping, and never by both.
    if stated.get("mapping").is_some() {
        others = others.without("host");
    }
    let others = stated.iter().fold(others, |others, (name, _)| others.without(name));
    if default.is_empty() || others == PropertyString::new() {
        return wanted.to_owned();
    }
    stated.and(&others).to_string()
}

fn owned((name, value): (&str, &str)) -> (String, String) {
    (name.to_owned(), value.to_owned())
}

/// Whether two NICs are equal but for their MAC addresses, one of which Proxmox files under the
/// model's name.
pub fn are_equal_nics(wanted: &PropertyString, present: &str) -> bool {
    let read = |nic: &PropertyString| -> BTreeMap<_, _> {
        let settings = nic.iter().filter_map(|(name, value)| match name {
            "macaddr" => None,
            "bridge" | "model" => Some(owned((name, value))),
            _ if value.contains(':') => Some(owned(("model", name))),
            _ => Some((name.to_owned(), normal(value))).filter(|(_, value)| value != "0"),
        });
        settings.collect()
    };
    read(wanted) == read(&PropertyString::parse(present, "model"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_the_same_however_it_is_written() {
        for (key, wanted, present, is_equal) in [
            ("cpu", "cputype=host", "host", true),
            ("cpu", "cputype=host", "host,flags=+aes", false),
            ("memory", "2048", "current=2048", true),
            ("agent", "1", "enabled=on", true),
            ("cpulimit", "2", "2.0", true),
            ("hotplug", "disk,usb", "usb,disk", true),
            ("sockets", "1", "", true),
            ("sockets", "2", "", false),
            ("balloon", "0", "", false),
            ("machine", "q35", "pc-q35-9.2+pve1", true),
            ("machine", "pc", "pc-q35-9.2", false),
            ("cpuunits", "20000", "10000", true),
            ("name", "1", "01", false),
        ] {
            let pairs =
                [(key, present), ("ostype", "win11")].into_iter().filter(|(_, it)| !it.is_empty());
            assert_eq!(
                are_equal(key, wanted, &pairs.collect()),
                is_equal,
                "{key}: {wanted}, {present}"
            );
        }
    }

    #[test]
    fn a_nic_is_the_same_under_any_mac_and_with_its_zeros_left_out() {
        let wanted = PropertyString::parse("model=virtio,bridge=vmbr0,firewall=0,rate=12.50", "");
        assert!(are_equal_nics(&wanted, "virtio=BC:24:11:00:00:01,bridge=vmbr0,rate=12.5"));
        assert!(!are_equal_nics(&wanted, "e1000=BC:24:11:00:00:01,bridge=vmbr0,rate=12.5"));
        assert!(!are_equal_nics(&wanted, "virtio=BC:24:11:00:00:01,bridge=vmbr0,rate=12.5,tag=5"));
    }
}
