//! Request parameters, and the `a=1,b=2` property strings that some of them hold.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use crate::{ByteSize, InvalidValue, Mac, VmId, VolumeId};

/// Whether Proxmox lets only `root@pam` itself, and no token, set or remove this key of a VM's config.
pub fn is_root_only(key: &str, value: &str) -> bool {
    let device = || PropertyString::parse(value, "host");
    match key.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "affinity" | "amd-sev" | "arch" | "args" | "hookscript" | "hugepages" | "intel-tdx"
        | "ivshmem" | "keephugepages" | "lock" | "parallel" | "spice_enhancements" | "vmgenid" => {
            true
        }
        "hostpci" => device().get("host").or(device().get("romfile")).is_some(),
        "usb" => device().get("host").is_some_and(|host| host != "spice"),
        "serial" => value != "socket",
        _ => false,
    }
}

/// Whether this key of a VM's config holds a volume that is attached.
pub fn is_drive(key: &str) -> bool {
    let family = key.trim_end_matches(|c: char| c.is_ascii_digit());
    ["efidisk", "ide", "sata", "scsi", "tpmstate", "virtio"].contains(&family)
}

/// The tags in a config's `tags`.
pub fn split_tags(text: &str) -> impl Iterator<Item = &str> {
    text.split([';', ',', ' ']).filter(|tag| !tag.is_empty())
}

/// A value in the form that Proxmox reads. `None` leaves its key out.
pub trait Value {
    fn text(&self) -> Option<String>;
}

impl Value for bool {
    fn text(&self) -> Option<String> {
        u8::from(*self).text()
    }
}

impl<T: Value> Value for Option<T> {
    fn text(&self) -> Option<String> {
        self.as_ref()?.text()
    }
}

impl<T: Value + ?Sized> Value for &T {
    fn text(&self) -> Option<String> {
        (**self).text()
    }
}

macro_rules! as_displayed {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn text(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}

as_displayed!(str, String, u8, u16, u32, u64, ByteSize, Mac, PropertyString, VmId, VolumeId);

/// The parameters of one call, or the keys of a VM config to be written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Params(BTreeMap<Cow<'static, str>, String>);

impl Params {
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `key`, unless `value` is `None`.
    pub fn with(mut self, key: impl Into<Cow<'static, str>>, value: impl Value) -> Self {
        self.0.extend(value.text().map(|text| (key.into(), text)));
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, value.as_str()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// The VM config keys among these that need real root.
    pub fn root_only_keys(&self) -> Vec<String> {
        self.iter()
            .filter(|(key, value)| is_root_only(key, value))
            .map(|(key, _)| key.to_owned())
            .collect()
    }

    /// These, with `more` added or in their place.
    pub fn and(mut self, more: &Self) -> Self {
        self.0.extend(more.0.clone());
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.0.remove(key);
        self
    }

    /// Whether these VM config keys have Proxmox make a disk, as `scsi1=local:8` does.
    pub fn make_disks(&self) -> bool {
        self.iter().filter(|(key, _)| is_drive(key)).any(|(_, value)| {
            let drive = PropertyString::parse(value, "file");
            let name = drive.get("file").and_then(|file| Some(file.split_once(':')?.1));
            name.is_some_and(|name| name == "cloudinit" || name.parse::<f64>().is_ok())
        })
    }

    pub(crate) fn encode(&self) -> String {
        form_urlencoded::Serializer::new(String::new()).extend_pairs(self.iter()).finish()
    }
}

/// A list of `key=value` pairs. The format has no escapes, so values that need one are refused.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PropertyString(Vec<(String, String)>);

impl PropertyString {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `key`, unless `value` is `None`.
    pub fn with(mut self, key: &'static str, value: impl Value) -> Result<Self, InvalidValue> {
        if let Some(text) = value.text() {
            if text.is_empty() || text.contains(|c: char| ",=".contains(c) || !c.is_ascii_graphic())
            {
                return Err(InvalidValue::new(&text, "a plain word, free of ',', '=' and spaces"));
            }
            self.0.push((key.to_owned(), text));
        }
        Ok(self)
    }

    /// Reads `text`; a value with no key belongs to `default_key`.
    pub fn parse(text: &str, default_key: &str) -> Self {
        let parts = text.split(',').filter(|part| !part.is_empty());
        let pairs = parts.map(|part| part.split_once('=').unwrap_or((default_key, part)));
        Self(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// These pairs, and then `more`.
    pub fn and(mut self, more: &Self) -> Self {
        self.0.extend(more.0.iter().cloned());
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.0.retain(|(name, _)| name != key);
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl fmt::Display for PropertyString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn false_and_zero_are_sent_and_none_is_not() {
        let params =
            Params::new().with("acpi", false).with("balloon", 0u32).with("kvm", None::<bool>);
        assert_eq!(params.encode(), "acpi=0&balloon=0");
    }

    #[test]
    fn what_proxmox_splits_forms_on_is_escaped() {
        assert_eq!(Params::new().with("tags", "a;b=c&d").encode(), "tags=a%3Bb%3Dc%26d");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_value_adds_a_key(value in "[a-c,=; \n]{0,6}") {
            if let Ok(built) = PropertyString::new().with("bridge", &value) {
                prop_assert_eq!(PropertyString::parse(&built.to_string(), "model"), built);
            }
        }
    }
}
