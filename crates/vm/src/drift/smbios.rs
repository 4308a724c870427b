//! The SMBIOS strings, which share a key with the VM's identity.

use std::collections::BTreeMap;

use base64::prelude::*;
use capve_proxmox::PropertyString;

use super::{Comparison, Fix};

/// Proxmox's, for the whole value.
const LENGTH_LIMIT: usize = 512;

/// The strings of an `smbios1` value, by field.
fn strings(value: &str) -> BTreeMap<String, Vec<u8>> {
    let all = PropertyString::parse(value, "");
    let is_encoded = all.get("base64") == Some("1");
    let strings = all.iter().filter(|(field, _)| !["base64", "uuid"].contains(field));
    BTreeMap::from_iter(strings.map(|(field, value)| {
        let decoded = is_encoded.then(|| BASE64_STANDARD.decode(value).ok()).flatten();
        (field.to_owned(), decoded.unwrap_or(value.into()))
    }))
}

/// One line for each string.
pub fn readable(value: &str) -> String {
    let line =
        |(field, text): (String, Vec<u8>)| format!("{field}={}\n", String::from_utf8_lossy(&text));
    strings(value).into_iter().map(line).collect()
}

impl Comparison<'_> {
    pub(super) fn smbios(&mut self) {
        let present = strings(self.vm.config.get("smbios1").unwrap_or_default());
        let mut wanted = present.clone();
        wanted.retain(|field, _| self.spec.is_adopted || !self.managed.smbios.contains(field));
        wanted.extend(
            self.spec.smbios.iter().map(|(field, text)| (field.clone(), text.clone().into())),
        );
        if wanted != present {
            let fields = wanted
                .iter()
                .map(|(field, text)| format!(",{field}={}", BASE64_STANDARD.encode(text)));
            let value = format!("uuid={},base64=1{}", self.claim.uuid, fields.collect::<String>());
            let fix = match value.len() <= LENGTH_LIMIT {
                true => Fix::Set(value),
                false => {
                    Fix::ByHand("Proxmox takes about 300 bytes of strings; shorten them".to_owned())
                }
            };
            self.differs("smbios1", fix);
        }
    }
}
