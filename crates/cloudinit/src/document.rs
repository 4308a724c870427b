//! Writes YAML in its JSON form, where every string is quoted. cloud-init reads YAML 1.1, in which
//! an unquoted `no` is a boolean and an unquoted MAC address can be a number.

use serde_json::Value;

pub fn render(document: &Value) -> String {
    let mut yaml = String::new();
    // JSON leaves characters raw that YAML refuses or takes for line breaks. They occur only in strings.
    for character in format!("{document:#}\n").chars() {
        match u32::from(character) {
            ..0x7f => yaml.push(character),
            code @ ..0x10000 => yaml += &format!("\\u{code:04x}"),
            code => yaml += &format!("\\U{code:08x}"),
        }
    }
    yaml
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn text_never_adds_structure(text in "(?s).{0,12}|[\n\"'#:\\\\ {}\u{85}\u{2028}-]{0,12}") {
            let document = json!({"runcmd": [text]});
            let rendered = super::render(&document);
            prop_assert!(rendered.is_ascii());
            prop_assert_eq!(serde_saphyr::from_str::<serde_json::Value>(&rendered).unwrap(), document);
        }
    }
}
