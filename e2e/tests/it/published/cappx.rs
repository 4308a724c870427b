use serde_json::{Value, json};

#[test]
#[ignore = "needs CAPVE_TEST_DATA"]
fn cappxs_fields_keep_their_names_types_and_values() {
    let (crds, table) = (capve_api::crds(), super::read("cappx/spec-fields.tsv"));
    for row in table.lines().skip(1) {
        let [kind, path, field_type, required, _default, constraints] =
            row.split('\t').collect::<Vec<_>>()[..]
        else {
            panic!("{row}")
        };
        let root = json!(
            crds.iter().find(|crd| crd.spec.names.kind == kind).unwrap().spec.versions[0].schema
        )["openAPIV3Schema"]
            .take();
        let at = |path: &str| {
            root.pointer(&format!(
                "/properties/{}",
                path.replace("[]", "/items").replace('.', "/properties/")
            ))
        };
        let field = at(path).unwrap_or_else(|| panic!("{path} is not served"));
        if field["x-kubernetes-int-or-string"] == true {
            assert!(["integer", "string"].contains(&field_type), "{path}");
        } else {
            assert_eq!(field["type"], field_type, "{path}");
        }
        if let Some((parent, name)) = path.rsplit_once('.') {
            let is_required = at(parent).unwrap()["required"]
                .as_array()
                .is_some_and(|names| names.contains(&json!(name)));
            assert!(!is_required || required == "required", "{path} has become required");
        }
        if let (Some(theirs), Some(ours)) =
            (constraints.strip_prefix("enum="), field["enum"].as_array())
        {
            assert!(
                serde_json::from_str::<Vec<Value>>(theirs)
                    .unwrap()
                    .iter()
                    .all(|value| ours.contains(value)),
                "{path}"
            );
        }
    }
}
