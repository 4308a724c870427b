//! Property strings, sizes and lists (`PVE::JSONSchema`).

use std::collections::BTreeMap;

pub const NIC_MODELS: &[&str] = &["e1000", "e1000e", "rtl8139", "virtio", "vmxnet3"];
const UNITS: &str = "KMGT";

pub type Properties = BTreeMap<String, String>;

/// Reads `a,b=c`, where a value with no key belongs to `default_key`.
pub fn parse(text: &str, default_key: Option<&str>) -> Result<Properties, String> {
    let mut properties = Properties::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        let pairs = match (part.split_once('='), default_key) {
            (Some(("", _) | (_, "")), _) => {
                return Err("missing key in comma-separated list property".into());
            }
            // `virtio=<MAC>` stands for both the model and the address.
            (Some((model, mac)), Some("model")) if NIC_MODELS.contains(&model) => {
                vec![("model", model), ("macaddr", mac)]
            }
            (Some(pair), _) => vec![pair],
            (None, Some(key)) => vec![(key, part)],
            (None, None) => {
                return Err("value without key, but schema does not define a default key".into());
            }
        };
        for (key, value) in pairs {
            if properties.insert(key.to_owned(), value.to_owned()).is_some() {
                return Err(format!("duplicate key in comma-separated list property: {key}"));
            }
        }
    }
    Ok(properties)
}

/// Reads a value that has already passed validation.
pub fn read(text: &str, default_key: &str) -> Properties {
    parse(text, Some(default_key)).unwrap_or_default()
}

/// Writes the default key's value first, and the rest in order.
pub fn print(mut properties: Properties, default_key: &str) -> String {
    let first = properties.remove(default_key);
    let rest = properties.iter().map(|(key, value)| format!("{key}={value}"));
    first.into_iter().chain(rest).collect::<Vec<_>>().join(",")
}

pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| ",;\0".contains(c) || c.is_whitespace()).filter(|item| !item.is_empty())
}

pub fn parse_size(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(|c| UNITS.contains(c));
    let unit = &text[number.len()..];
    let power = if unit.is_empty() { 0 } else { UNITS.find(unit)? + 1 };
    Some((number.parse::<f64>().ok()? * 1024f64.powi(power as i32)) as u64)
}

pub fn print_size(mut size: u64) -> String {
    let mut suffix = String::new();
    for unit in UNITS.chars() {
        if size == 0 || !size.is_multiple_of(1024) {
            break;
        }
        (size, suffix) = (size / 1024, unit.to_string());
    }
    format!("{size}{suffix}")
}
