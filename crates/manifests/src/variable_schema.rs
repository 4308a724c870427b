//! The schema of a ClusterClass variable, taken from the CRD field that the variable sets.

use serde_json::{Value, json};

use crate::Error;

/// The keywords that a ClusterClass lacks, and `default`, which is left to the CRD.
const LEFT_OUT: [&str; 4] =
    ["default", "x-kubernetes-list-type", "x-kubernetes-list-map-keys", "x-kubernetes-map-type"];

/// The schema, as YAML, of `field`: a kind and a path in its spec, such as `ProxmoxMachine hardware`.
pub fn render(field: &str) -> Result<String, Error> {
    let mut schema = find(field).ok_or_else(|| Error::NoSuchField(field.to_owned()))?;
    adapt(&mut schema);
    // The CRD has this bound as a rule on the whole spec, as not every machine becomes a Node.
    if let Some(least) = schema.pointer_mut("/properties/memory/minimum") {
        *least = json!(512);
    }
    Ok(serde_saphyr::to_string(&schema)?)
}

fn find(field: &str) -> Option<Value> {
    let (kind, path) = field.split_once(' ')?;
    let crd = capve_api::crd(kind)?;
    let root = serde_json::to_value(&crd.spec.versions.first()?.schema).ok()?;
    let pointer = format!("/spec/{}", path.replace('.', "/")).replace('/', "/properties/");
    root["openAPIV3Schema"].pointer(&pointer).cloned()
}

fn adapt(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, _| !LEFT_OUT.contains(&keyword.as_str()));
    // A ClusterClass takes only whole numbers as bounds.
    if let Some(least) = keywords.get("minimum").and_then(Value::as_f64)
        && least.fract() != 0.0
    {
        keywords.remove("minimum");
        let rule = json!({"rule": format!("self >= {least}"), "message": format!("must be at least {least}")});
        keywords.insert("x-kubernetes-validations".to_owned(), json!([rule]));
    }
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("items" | "additionalProperties", inner) => adapt(inner),
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(adapt),
            _ => {}
        }
    }
}
