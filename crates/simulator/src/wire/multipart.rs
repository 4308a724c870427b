//! The upload parser, which takes its fields in one order only (`file_upload_multipart`).

use bytes::Bytes;

use super::request::Parameters;
use crate::error::{Result, die};

const FIELDS_IN_ORDER: [&str; 3] = ["content", "checksum-algorithm", "checksum"];

pub fn parse(body: &Bytes, boundary: &str) -> Result<Parameters> {
    let opening = format!("--{boundary}\r\nContent-Disposition: form-data; name=\"");
    let mut parameters = Parameters::default();
    let mut expected = FIELDS_IN_ORDER.iter();
    let mut rest = &body[..];
    loop {
        let part = rest.strip_prefix(opening.as_bytes()).and_then(|part| split(part, b"\r\n\r\n"));
        let Some((headers, content)) = part else { die!("upload failed") };
        let headers = String::from_utf8_lossy(headers);
        let mut quoted = headers.split('"');
        let name = quoted.next().unwrap_or_default();

        if let (Some("; filename="), Some(file_name)) = (quoted.next(), quoted.next()) {
            if name != "filename" {
                die!("wrong field name '{name}' for file upload, expected 'filename'");
            }
            // Everything up to the closing delimiter is the file, later fields included.
            let Some((file, _)) = split(content, format!("\r\n--{boundary}--").as_bytes()) else {
                die!("upload failed");
            };
            parameters.values.insert("filename".into(), file_name.into());
            parameters.file = Some(body.slice_ref(file));
            return Ok(parameters);
        }

        if !FIELDS_IN_ORDER.contains(&name) {
            die!("wrong field name '{name}' for file upload, expected 'filename'");
        }
        let Some((value, next)) = split(content, b"\r\n") else { die!("upload failed") };
        // A field that comes out of order is lost.
        if expected.any(|field| *field == name) {
            parameters.values.insert(name.into(), String::from_utf8_lossy(value).into());
        }
        rest = next;
    }
}

fn split<'a>(bytes: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = bytes.windows(separator.len()).position(|window| window == separator)?;
    Some((&bytes[..at], &bytes[at + separator.len()..]))
}
