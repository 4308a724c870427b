//! Holds an object to its CRD's schema and CEL rules, as the API server would.

use anyhow::{Context, Result, anyhow, bail};
use boon::{Compiler, Draft, Schemas, ValidationError};
use serde_json::Value;

/// Fails with every rule that `object` breaks. Its kind must be one of CAPVE's.
pub fn validate(object: &Value) -> Result<()> {
    let crd = capve_api::crds().into_iter().find(|crd| object["kind"] == crd.spec.names.kind);
    let version = crd.and_then(|crd| crd.spec.versions.into_iter().next());
    let schema = version.and_then(|it| it.schema?.open_api_v3_schema).context("it has no CRD")?;
    let mut object = object.clone();
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    default_and_validate(&serde_json::to_value(schema)?, object).map(drop)
}

/// `object` with the defaults of `schema`, unless it breaks one of its rules.
pub fn default_and_validate(schema: &Value, mut object: Value) -> Result<Value> {
    drop_nulls(&mut object);
    let object = kube_cel::apply_defaults(schema, &object);

    let mut problems = check_keywords(schema, &object)?;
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
fn drop_nulls(value: &mut Value) {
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
    let index = compiler
        .add_resource(LOCATION, schema.clone())
        .and_then(|()| compiler.compile(LOCATION, &mut schemas))
        .map_err(|error| anyhow!("cannot read its schema: {error:#}"))?;
    Ok(schemas.validate(object, index).err().iter().flat_map(root_causes).collect())
}

fn root_causes(error: &ValidationError) -> Vec<String> {
    if !error.causes.is_empty() {
        return error.causes.iter().flat_map(root_causes).collect();
    }
    let path = error.instance_location.to_string().replace('/', ".");
    vec![format!("{}: {}", path.trim_start_matches('.'), error.kind)]
}
