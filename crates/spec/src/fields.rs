//! Reads single fields of a spec, or of its object's metadata.

use std::{fmt::Display, str::FromStr, time::Duration};

use capve_proxmox::VmId;
use kube::{Resource, ResourceExt};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::SpecError;

/// An optional text field. CAPPX's manifests write an empty string for "not set".
pub fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

/// Parses an optional field, and names it if that fails.
pub fn parse<T: FromStr<Err: Display>>(
    field: &str,
    text: Option<&str>,
) -> Result<Option<T>, SpecError> {
    text.map(|text| text.parse().map_err(|problem| SpecError::invalid(field, problem))).transpose()
}

/// A field such as `10m`, whose form the CRD has checked.
pub fn duration(text: &Option<String>) -> Option<Duration> {
    Duration::try_from(text.as_ref()?.parse::<jiff::SignedDuration>().ok()?).ok()
}

/// A whole Kubernetes version as Cluster API writes it, such as `v1.36.3`. The `v` may be left out.
pub fn kubernetes_version(text: &str) -> Option<String> {
    let text = text.strip_prefix('v').unwrap_or(text);
    let numbers = Vec::from_iter(text.split(['+', '-']).next()?.split('.'));
    let is_whole = numbers.len() == 3 && numbers.iter().all(|it| it.parse::<u16>().is_ok());
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || ".+-".contains(c));
    (is_whole && is_plain).then(|| format!("v{text}"))
}

/// Parses a VMID, and names its field if that fails.
pub fn vmid(field: &str, number: u32) -> Result<VmId, SpecError> {
    VmId::try_from(number).map_err(|problem| SpecError::invalid(field, problem))
}

/// `general`, with each field that `specific` sets replaced as a whole.
pub(crate) fn overlay<T: Serialize + DeserializeOwned>(general: T, specific: &impl Serialize) -> T {
    let mut merged = json!(general);
    if let Value::Object(fields) = json!(specific) {
        for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            merged[name] = value;
        }
    }
    serde_json::from_value(merged).unwrap_or(general)
}

/// Whether `object` has the annotation `key` with the value `true`.
pub fn is_annotated_true(object: &impl ResourceExt, key: &str) -> bool {
    object.annotations().get(key).is_some_and(|value| value == "true")
}

/// The object's namespace. One from a file may name none.
pub(crate) fn namespace(object: &impl Resource) -> &str {
    object.meta().namespace.as_deref().unwrap_or("default")
}

/// The name of the object's owner of kind `O`, whatever its API version.
pub fn owner_name<O: Resource<DynamicType = ()>>(object: &impl ResourceExt) -> Option<&str> {
    let owner = object.owner_references().iter().find(|owner| {
        owner.kind == O::kind(&()) && owner.api_version.split('/').next() == Some(&O::group(&()))
    });
    Some(&owner?.name)
}
