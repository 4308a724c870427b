//! The SMBIOS strings, which share a key with the VM's identity.

use std::collections::BTreeMap;

use base64::prelude::*;
use capve_proxmox::PropertyString;

use super::{Comparison, Fix};

/// Proxmox's, for the whole value.
const LENGTH_LIMIT: usize = 512;

impl Comparison<'_> {
    pub(super) fn smbios(&mut self) {
        let present = PropertyString::parse(self.vm.config.get("smbios1").unwrap_or_default(), "");
        let is_encoded = present.get("base64") == Some("1");
        let strings = present.iter().filter(|(field, _)| !["base64", "uuid"].contains(field));
        let present = BTreeMap::from_iter(strings.map(|(field, value)| {
            let decoded = is_encoded.then(|| BASE64_STANDARD.decode(value).ok()).flatten();
            (field, decoded.unwrap_or(value.into()))
        }));

        let mut wanted = present.clone();
        wanted.retain(|field, _| !self.managed.smbios.contains(*field));
        wanted
            .extend(self.target.smbios.iter().map(|(field, text)| (&**field, text.clone().into())));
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
