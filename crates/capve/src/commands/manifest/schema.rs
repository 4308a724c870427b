//! Holds an object to its CRD's schema and CEL rules, as the API server would.

use anyhow::{Context, Result, anyhow, bail};
use boon::{Compiler, Draft, Schemas, ValidationError};
use serde_json::{Value, json};

const OBJECT_NAME: &str = r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$";

/// Fails with every rule that `object` breaks. Its kind must be one of CAPVE's.
pub fn validate(object: &Value) -> Result<()> {
    let crd = object["kind"].as_str().and_then(capve_api::crd);
    let version = crd.and_then(|crd| crd.spec.versions.into_iter().next());
    let schema = version.and_then(|it| it.schema?.open_api_v3_schema).context("it has no CRD")?;
    let mut object = object.clone();
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    let mut schema = serde_json::to_value(schema)?;
    let name = json!({"type": "string", "maxLength": 253, "pattern": OBJECT_NAME});
    schema["properties"]["metadata"] = json!({"type": "object", "properties": {"name": name}});
    default_and_validate(&schema, object).map(drop)
}

/// `object` with the defaults of `schema`, unless it breaks one of its rules.
pub fn default_and_validate(schema: &Value, mut object: Value) -> Result<Value> {
    drop_nulls(&mut object);
    let object = kube_cel::apply_defaults(schema, &object);

    let mut problems = check_keywords(schema, &object)?;
    problems.extend(repeated_entries(schema, &object, ""));
    if problems.is_empty()
        && let Err(broken) = kube_cel::validate(schema, &object, None)
    {
        problems.extend(broken.into_iter().map(|it| format!("{}: {}", it.field_path, it.message)));
    }
    if !problems.is_empty() {
        bail!("{}", problems.join("; "));
    }
    Ok(object)
}

/// The API server takes a field that is null to be absent.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The problems that OpenAPI's own keywords find, such as `pattern` and `maximum`.
fn check_keywords(schema: &Value, object: &Value) -> Result<Vec<String>> {
    const LOCATION: &str = "urn:capve:crd";
    let mut schemas = Schemas::new();
    let mut compiler = Compiler::new();
    compiler.set_default_draft(Draft::V7);
    let unreadable = |error| anyhow!("cannot read its schema: {error:#}");
    compiler.add_resource(LOCATION, schema.clone()).map_err(unreadable)?;
    let index = compiler.compile(LOCATION, &mut schemas).map_err(unreadable)?;
    Ok(schemas.validate(object, index).err().iter().flat_map(root_causes).collect())
}

fn root_causes(error: &ValidationError) -> Vec<String> {
    if !error.causes.is_empty() {
        return error.causes.iter().flat_map(root_causes).collect();
    }
    let path = error.instance_location.to_string().replace('/', ".");
    vec![format!("{}: {}", path.trim_start_matches('.'), error.kind)]
}

/// The entries that a list of the type `map` or `set` has twice.
fn repeated_entries(schema: &Value, value: &Value, path: &str) -> Vec<String> {
    let mut problems = Vec::new();
    for (name, field) in value.as_object().into_iter().flatten() {
        let inner = format!("{path}.{name}");
        problems.extend(repeated_entries(&schema["properties"][name], field, &inner));
    }
    let mut seen = Vec::new();
    for entry in value.as_array().into_iter().flatten() {
        problems.extend(repeated_entries(&schema["items"], entry, path));
        let keys = schema["x-kubernetes-list-map-keys"].as_array().into_iter().flatten();
        let identity = match schema["x-kubernetes-list-type"].as_str() {
            Some("map") => keys.filter_map(|key| entry.get(key.as_str()?).cloned()).collect(),
            Some("set") => json!([entry]),
            _ => continue,
        };
        if seen.contains(&identity) {
            problems.push(format!("{}: {identity} is listed twice", path.trim_start_matches('.')));
        }
        seen.push(identity);
    }
    problems
}
