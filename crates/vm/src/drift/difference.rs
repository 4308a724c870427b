//! One way in which a VM differs from its spec, and how that is put into words.

use std::fmt;

use capve_proxmox::{ByteSize, VmConfig};

use super::smbios;
use crate::Disk;

/// How much of a value a message shows, in characters.
const SHOWN: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    /// A key of the config, or a field of the spec that has none.
    pub key: String,
    /// What the VM has and what the spec asks for, unless the fix says that itself.
    values: Option<(String, String)>,
    pub(crate) fix: Fix,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fix {
    Set(String),
    Delete,
    Grow(ByteSize),
    AttachKept(Box<Disk>),
    /// Only a person may put it right. The text says why, and what would help.
    ByHand(String),
}

impl Difference {
    pub(crate) fn new(key: &str, fix: Fix, config: &VmConfig) -> Self {
        let against = |wanted| Some(contrast(key, config.get(key).unwrap_or_default(), wanted));
        let values = match &fix {
            Fix::Set(value) => against(value),
            Fix::Delete => against(""),
            Fix::AttachKept(disk) => against(&format!("the kept disk {}", disk.name)),
            Fix::Grow(size) => {
                let present = config.drive(key).and_then(|drive| drive.size).unwrap_or_default();
                Some((present.to_string(), size.to_string()))
            }
            Fix::ByHand(_) => None,
        };
        Self { key: key.to_owned(), values, fix }
    }

    pub(crate) fn by_hand(key: &str, present: &str, wanted: &str, why: &str) -> Self {
        let values = Some(contrast(key, present, wanted));
        Self { key: key.to_owned(), values, fix: Fix::ByHand(why.to_owned()) }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values =
            self.values.iter().map(|(has, asked)| format!("it has {has}, and the spec {asked}"));
        let why = if let Fix::ByHand(why) = &self.fix { Some(why.clone()) } else { None };
        write!(f, "{} ({})", self.key, Vec::from_iter(values.chain(why)).join("; "))
    }
}

/// Two values of `key`, as a message shows them. Lines that both have are left out.
pub(crate) fn contrast(key: &str, present: &str, wanted: &str) -> (String, String) {
    let readable = |value: &str| match key {
        "smbios1" => smbios::readable(value),
        _ => value.to_owned(),
    };
    let present = readable(present);
    let wanted = readable(wanted);
    let show = |value: &str, other: &str| {
        let own =
            value.lines().filter(|line| !line.is_empty() && !other.lines().any(|it| it == *line));
        let text = Vec::from_iter(own).join("\n");
        match text.char_indices().nth(SHOWN) {
            Some((end, _)) => format!("{:?}...", &text[..end]),
            None if text.is_empty() => "none".to_owned(),
            None if text.contains(char::is_whitespace) => format!("{text:?}"),
            None => text,
        }
    };
    (show(&present, &wanted), show(&wanted, &present))
}
