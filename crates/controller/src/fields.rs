//! Reads single fields of a spec.

use std::{fmt::Display, str::FromStr, time::Duration};

use crate::ConditionDetail;

/// An optional text field. CAPPX's manifests write an empty string for "not set".
pub fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

/// Parses an optional field, and names it if that fails.
pub fn parse<T: FromStr<Err: Display>>(
    field: &str,
    text: Option<&str>,
) -> Result<Option<T>, ConditionDetail> {
    text.map(|text| text.parse().map_err(|problem| ConditionDetail::invalid(field, problem)))
        .transpose()
}

/// A field such as `10m`, whose form the CRD has checked.
pub fn duration(text: &Option<String>) -> Option<Duration> {
    Duration::try_from(text.as_ref()?.parse::<jiff::SignedDuration>().ok()?).ok()
}
