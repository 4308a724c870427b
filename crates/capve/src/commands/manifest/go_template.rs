//! Evaluates the Go templates of a ClusterClass that only read variables. Any other is refused.

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde_json::{Value, json};

pub const NOT_EVALUATED: &str = "only Cluster API can evaluate it";

/// The variable at a `path` such as `a.b[0]`, if that is set.
pub fn lookup<'a>(variables: &'a Value, path: &str) -> Result<Option<&'a Value>> {
    let value = variables.pointer(&format!("/{}", path.replace(['.', '['], "/").replace(']', "")));
    // Cluster API has more built-in variables than are known here.
    ensure!(value.is_some() || !path.starts_with("builtin"), NOT_EVALUATED);
    Ok(value)
}

/// The value of an expression such as `.a.b` or `(index .a 0).b`, if that is set.
fn evaluate<'a>(expression: &str, variables: &'a Value) -> Result<Option<&'a Value>> {
    let path = Regex::new(r"\(index\s+(\S+)\s+([0-9]+)\)")?.replace_all(expression, "$1.$2");
    ensure!(Regex::new(r"^(\.\w+)+$")?.is_match(&path), NOT_EVALUATED);
    lookup(variables, &path[1..])
}

/// Whether an `enabledIf` holds.
pub fn holds(condition: &str, variables: &Value) -> Result<bool> {
    let form = Regex::new(r"^\s*\{\{-?\s*if\s+(.+?)\s*-?\}\}true\{\{-?\s*end\s*-?\}\}\s*$")?;
    let parts = form.captures(condition).context(NOT_EVALUATED)?;
    let empty = [json!(false), json!(0), json!(""), json!([]), json!({})];
    Ok(evaluate(&parts[1], variables)?.is_some_and(|value| !empty.contains(value)))
}

/// The value that a `valueFrom.template` gives.
pub fn render(template: &str, variables: &Value) -> Result<Value> {
    let mut pieces = template.split("{{");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (expression, rest) = piece.split_once("}}").context(NOT_EVALUATED)?;
        match evaluate(expression.trim(), variables)? {
            Some(Value::String(value)) => text += value,
            Some(value @ (Value::Number(_) | Value::Bool(_))) => text += &value.to_string(),
            Some(_) => bail!(NOT_EVALUATED),
            None => bail!("{} is not set", expression.trim()),
        }
        text += rest;
    }
    serde_saphyr::from_str(&text).context("its template does not give YAML")
}
