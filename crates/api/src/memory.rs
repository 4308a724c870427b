//! An amount of memory in a spec: a number of MiB, or a text with a unit, such as `8Gi`.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de::Error};

const TEXT: &str = r"^([0-9]{1,7}|[0-9]{1,12}([.][0-9]{1,6})? ?[KMGTkmgt][iI]?[bB]?)$";

/// The schema of an amount that is at least `LEAST` MiB. Only a number is held to that here.
pub fn schema<const LEAST: u32>(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "minimum": LEAST, "maximum": 1 << 30, "pattern": TEXT, "maxLength": 24,
    })
}

/// Reads either form as MiB. Nothing that the schema allows fails, so that no object can hold up a watch.
pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a number of MiB, or an amount such as 8Gi")]
    enum Amount {
        Number(u32),
        Text(String),
    }
    match Option::deserialize(input)? {
        None => Ok(None),
        Some(Amount::Number(mib)) => Ok(Some(mib)),
        Some(Amount::Text(text)) => match to_mib(&text) {
            Some(mib) => Ok(Some(mib)),
            None => Err(D::Error::custom(format!("{text:?} is not an amount such as 8Gi"))),
        },
    }
}

/// Every unit is binary, as in Proxmox. An amount that is too large becomes the largest there is.
fn to_mib(text: &str) -> Option<u32> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit.to_ascii_uppercase().as_str() {
        "K" | "KI" | "KB" | "KIB" => 1.0 / 1024.0,
        "" | "M" | "MI" | "MB" | "MIB" => 1.0,
        "G" | "GI" | "GB" | "GIB" => 1024.0,
        "T" | "TI" | "TB" | "TIB" => 1024.0 * 1024.0,
        _ => return None,
    };
    let number: f64 = number.trim_end().parse().ok().filter(|number| *number >= 0.0)?;
    Some((number * factor).ceil() as u32)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_spelling_gives_the_same_amount() {
        for text in ["8192", "08192", "8Gi", "8G", "8g", "8 GB", "8GiB", "8192Mi", "8388608Ki"] {
            assert_eq!(deserialize(json!(text)).unwrap(), Some(8192), "{text}");
        }
        assert_eq!(deserialize(json!(8192)).unwrap(), Some(8192));
        assert_eq!(deserialize(json!("1.5Gi")).unwrap(), Some(1536));
        assert_eq!(deserialize(json!("999999999999T")).unwrap(), Some(u32::MAX));
        for wrong in [json!(""), json!("Gi"), json!("-1G"), json!("8X"), json!(1.5), json!(true)] {
            assert!(deserialize(wrong.clone()).is_err(), "{wrong}");
        }
    }
}
