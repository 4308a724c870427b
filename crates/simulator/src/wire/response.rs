//! Writes replies, with each error's message in the reason phrase.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use hyper::ext::ReasonPhrase;
use serde_json::{Value, json};

use crate::error::ApiError;

pub fn json(value: &Value) -> Response<Bytes> {
    let mut response = Response::new(value.to_string().into());
    let content_type = HeaderValue::from_static("application/json;charset=UTF-8");
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    response
}

pub fn failure(error: &ApiError) -> Response<Bytes> {
    let mut response = match error.status {
        _ if error.is_bare => Response::default(),
        595..=599 => Response::default(),
        _ => {
            let end = if error.status == 501 { "" } else { "\n" };
            let mut body = json!({"data": null, "message": format!("{}{end}", error.message)});
            if !error.errors.is_empty() {
                body["errors"] = json!(error.errors);
            }
            json(&body)
        }
    };
    *response.status_mut() =
        StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    let first_line = error.message.lines().next().unwrap_or_default();
    if let Ok(phrase) = ReasonPhrase::try_from(first_line.as_bytes()) {
        response.extensions_mut().insert(phrase);
    }
    response
}

pub fn without_reason(mut response: Response<Bytes>) -> Response<Bytes> {
    // A 400 keeps its body, which is all that says what was wrong.
    if response.extensions_mut().remove::<ReasonPhrase>().is_some() && response.status() != 400 {
        *response.body_mut() = json!({"data": null}).to_string().into();
    }
    response
}
