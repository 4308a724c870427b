//! Takes the parameters out of a request.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{Method, Request, header};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::multipart;
use crate::error::{ApiError, Result};

const BODY_LIMIT: usize = 512 << 10;

#[derive(Default)]
pub struct Parameters {
    pub values: BTreeMap<String, String>,
    /// The file of an upload.
    pub file: Option<Bytes>,
}

pub fn header_text<'a>(request: &'a Request<Bytes>, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

pub fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

pub fn parameters(request: &Request<Bytes>) -> Result<Parameters> {
    let method = request.method();
    if ![Method::GET, Method::POST, Method::PUT, Method::DELETE].contains(method) {
        return Err(ApiError::new(501, format!("method '{method}' not available")));
    }
    if request.headers().contains_key(header::TRANSFER_ENCODING) {
        return Err(ApiError::new(501, "chunked transfer encoding not supported"));
    }
    let mut parameters =
        if request.body().is_empty() { Parameters::default() } else { body(request)? };
    parameters.values.extend(form(request.uri().query().unwrap_or_default()));
    Ok(parameters)
}

fn body(request: &Request<Bytes>) -> Result<Parameters> {
    let (method, body) = (request.method(), request.body());
    if ![Method::POST, Method::PUT].contains(method) {
        return Err(ApiError::new(501, format!("Unexpected content for method '{method}'")));
    }
    let content_type =
        header_text(request, "content-type").unwrap_or("application/x-www-form-urlencoded");
    if let Some(boundary) = content_type.strip_prefix("multipart/form-data; boundary=") {
        return multipart::parse(body, boundary);
    }
    if body.len() > BODY_LIMIT {
        return Err(ApiError::new(501, "for data too large"));
    }
    let values = match content_type.split(';').next() {
        Some("application/x-www-form-urlencoded") => form(&String::from_utf8_lossy(body)),
        Some("application/json") => json(body)?,
        _ => {
            return Err(ApiError::new(
                506,
                format!("upload 'Content-Type '{content_type}' not implemented"),
            ));
        }
    };
    Ok(Parameters { values, file: None })
}

/// Splits on `;` as well as `&`, and cuts a value at a raw `=` (`decode_urlencoded`).
fn form(text: &str) -> BTreeMap<String, String> {
    let mut values = BTreeMap::<String, String>::new();
    for pair in text.split(['&', ';']).filter(|pair| !pair.is_empty()) {
        let mut parts = pair.split('=').map(|part| unescape(&part.replace('+', " ")));
        let (key, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        values.entry(key).and_modify(|list| *list = format!("{list}\0{value}")).or_insert(value);
    }
    values
}

fn json(body: &[u8]) -> Result<BTreeMap<String, String>> {
    fn text(value: Value) -> String {
        match value {
            Value::String(text) => text,
            Value::Bool(flag) => u8::from(flag).to_string(),
            Value::Array(items) => items.into_iter().map(text).collect::<Vec<_>>().join("\0"),
            other => other.to_string(),
        }
    }

    let object: BTreeMap<String, Value> =
        serde_json::from_slice(body).map_err(|error| format!("malformed JSON string: {error}"))?;
    Ok(object
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key, text(value)))
        .collect())
}
