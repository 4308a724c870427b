//! Proxmox does not check replies against its schema: any number may arrive as a string.

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// Any JSON value as text, with booleans as `0` and `1`.
pub(crate) struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Self(match Value::deserialize(input)? {
            Value::String(text) => text,
            Value::Bool(flag) => u8::from(flag).to_string(),
            Value::Null => String::new(),
            other => other.to_string(),
        }))
    }
}

/// A count; fractions are rounded up, and nothing is zero.
pub(crate) fn number<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    let Text(text) = Text::deserialize(input)?;
    if text.is_empty() {
        return Ok(0);
    }
    text.parse()
        .or_else(|_| text.parse::<f64>().map(|fraction| fraction.ceil() as u64))
        .map_err(|_| D::Error::custom("expected a number"))
}

/// A fraction; nothing is zero.
pub(crate) fn fraction<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    match Text::deserialize(input)? {
        Text(text) if text.is_empty() => Ok(0.0),
        Text(text) => text.parse().map_err(|_| D::Error::custom("expected a number")),
    }
}

pub(crate) fn flag<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    number(input).map(|number| number != 0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn numbers_come_in_any_form() {
        for value in [json!(2), json!("2"), json!(1.5), json!("2.0")] {
            assert_eq!(super::number(value).unwrap(), 2);
        }
        for value in [json!(true), json!(1), json!("1")] {
            assert!(super::flag(value).unwrap());
        }
        assert!(!super::flag(json!(null)).unwrap());
        assert!(super::number(json!("many")).is_err());
    }
}
