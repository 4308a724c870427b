//! Reads the fields of one of CAPMOX's specs, so that none is dropped in silence.

use std::fmt::Display;

use serde_json::Value;

use crate::commands::findings::{Finding, Severity};

/// A spec, less the fields that have been read. Paths are such as `disks/bootVolume/sizeGb`.
pub struct Fields {
    rest: Value,
    findings: Vec<Finding>,
}

impl Fields {
    pub fn new(spec: &Value) -> Self {
        Self { rest: spec.clone(), findings: Vec::new() }
    }

    pub fn has(&self, path: &str) -> bool {
        self.rest.pointer(&format!("/{path}")).is_some_and(|value| !value.is_null())
    }

    /// Takes a field. One that is absent or empty is null.
    pub fn take(&mut self, path: &str) -> Value {
        let value = self.rest.pointer_mut(&format!("/{path}")).map(Value::take).unwrap_or_default();
        if value == "" || value == Value::Array(Vec::new()) { Value::Null } else { value }
    }

    /// Takes a number for which 0 means that it is not set.
    pub fn take_nonzero(&mut self, path: &str) -> Value {
        Some(self.take(path)).filter(|number| *number != 0).unwrap_or_default()
    }

    /// Takes a boolean. Any other value stays, and is reported.
    pub fn take_flag(&mut self, path: &str) -> Option<bool> {
        let flag = self.rest.pointer(&format!("/{path}"))?.as_bool()?;
        self.take(path);
        Some(flag)
    }

    /// The path of each entry of a list.
    pub fn entries(&self, path: &str) -> Vec<String> {
        let list = self.rest.pointer(&format!("/{path}")).and_then(Value::as_array);
        (0..list.map_or(0, Vec::len)).map(|index| format!("{path}/{index}")).collect()
    }

    /// Takes a field that CAPVE has no use for, and says `why` if it was set.
    pub fn leave_out(&mut self, path: &str, why: &str) {
        if !self.take(path).is_null() {
            self.note(path, format_args!("left out, as {why}"));
        }
    }

    pub fn note(&mut self, path: &str, text: impl Display) {
        self.report(Severity::Note, path, text);
    }

    pub fn obstacle(&mut self, path: &str, text: impl Display) {
        self.report(Severity::Obstacle, path, text);
    }

    fn report(&mut self, severity: Severity, path: &str, text: impl Display) {
        let mut field = String::new();
        for part in path.split('/') {
            match part.parse::<usize>() {
                Ok(index) => field += &format!("[{index}]"),
                Err(_) if field.is_empty() => field += part,
                Err(_) => field += &format!(".{part}"),
            }
        }
        self.findings.push(Finding::new(severity, format_args!("{field}: {text}")));
    }

    /// All findings, with one for each field that has not been read.
    pub fn finish(mut self) -> Vec<Finding> {
        for path in paths_in(&self.rest, "") {
            let text = "it is no field of CAPMOX 0.9 or has another type there; correct it, fill its variable in, or remove it";
            self.obstacle(path.trim_start_matches('/'), text);
        }
        self.findings
    }
}

fn paths_in(value: &Value, path: &str) -> Vec<String> {
    let inner = |key: &dyn Display, field| paths_in(field, &format!("{path}/{key}"));
    match value {
        Value::Null => Vec::new(),
        Value::Object(fields) => fields.iter().flat_map(|(key, it)| inner(key, it)).collect(),
        Value::Array(list) => list.iter().zip(0..).flat_map(|(it, n)| inner(&n, it)).collect(),
        _ => vec![path.to_owned()],
    }
}

/// `value` without the fields that are null or empty. An empty `ipv4` has a meaning, and stays.
pub fn pruned(mut value: Value) -> Value {
    match &mut value {
        Value::Object(fields) => fields.retain(|key, field| {
            *field = pruned(field.take());
            match field {
                Value::Null => false,
                Value::Array(list) => !list.is_empty(),
                Value::Object(inner) => !inner.is_empty() || key == "ipv4",
                _ => true,
            }
        }),
        Value::Array(list) => list.iter_mut().for_each(|item| *item = pruned(item.take())),
        _ => {}
    }
    value
}

/// A value as text. It may be a variable such as `${SIZE}` where a number belongs.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
