//! The data from a bootstrap provider, and the detection of its format.

use std::{
    hash::{Hash, Hasher},
    io::Read,
};

use flate2::read::MultiGzDecoder;
use secrecy::{ExposeSecret, SecretSlice};
use serde_json::Value;

/// A machine's bootstrap data and its format. The data is never changed, and `Debug` leaves it out.
#[derive(Clone, Debug)]
pub struct Bootstrap {
    bytes: SecretSlice<u8>,
    pub(crate) format: Format,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Format {
    CloudConfig {
        content_type: &'static str,
    },
    Ignition {
        version: String,
    },
    /// Any other format, such as a Talos machine config.
    Other,
}

impl Hash for Bootstrap {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.bytes().hash(hasher);
    }
}

impl Bootstrap {
    /// The maximum size of bootstrap data. Each machine being created holds its data in memory, and
    /// in base64 it must still fit the 1 MiB of a snippet. A control plane's is about 25 KiB.
    pub const SIZE_LIMIT: usize = 512 << 10;

    /// Detects the format, after unpacking any gzip, which Ignition does not read. Data that would
    /// unpack beyond the size limit stays packed.
    pub fn new(bytes: Vec<u8>) -> Self {
        let bytes = unpack(&bytes).unwrap_or(bytes);
        // It goes by the content: not every provider labels its Secret.
        let format = cloud_config(&bytes).or_else(|| ignition(&bytes)).unwrap_or(Format::Other);
        Self { bytes: bytes.into(), format }
    }

    pub fn is_cloud_config(&self) -> bool {
        matches!(self.format, Format::CloudConfig { .. })
    }

    pub fn is_ignition(&self) -> bool {
        matches!(self.format, Format::Ignition { .. })
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.expose_secret()
    }
}

fn unpack(packed: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    MultiGzDecoder::new(packed)
        .take(Bootstrap::SIZE_LIMIT as u64 + 1)
        .read_to_end(&mut bytes)
        .ok()?;
    (bytes.len() <= Bootstrap::SIZE_LIMIT).then_some(bytes)
}

/// Recognizes cloud-config by its first lines, as cloud-init does.
fn cloud_config(bytes: &[u8]) -> Option<Format> {
    let mut lines = bytes.trim_ascii_start().split(|byte| *byte == b'\n');
    let first = lines.next()?.to_ascii_lowercase();
    let (header, content_type) = match first.starts_with(b"## template: jinja") {
        true => (lines.find(|line| !line.trim_ascii().is_empty())?, "text/jinja2"),
        false => (&first[..], "text/cloud-config"),
    };
    (header.trim_ascii() == b"#cloud-config").then_some(Format::CloudConfig { content_type })
}

fn ignition(bytes: &[u8]) -> Option<Format> {
    let config: Value = serde_json::from_slice(bytes).ok()?;
    let version = config["ignition"]["version"].as_str()?;
    let is_known = version.starts_with("2.") || version.starts_with("3.");
    is_known.then(|| Format::Ignition { version: version.to_owned() })
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, read::GzEncoder};

    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        GzEncoder::new(bytes, Compression::fast()).read_to_end(&mut packed).unwrap();
        packed
    }

    #[test]
    fn the_content_tells_the_format_packed_or_not() {
        let cloud_config = |content_type| Format::CloudConfig { content_type };
        for (text, format) in [
            ("\n#cloud-config\r\na: b", cloud_config("text/cloud-config")),
            ("## template: jinja\n\n#cloud-config\n", cloud_config("text/jinja2")),
            (r#"{"ignition":{"version":"2.3.0"}}"#, Format::Ignition { version: "2.3.0".into() }),
            (r#"{"ignition":{}}"#, Format::Other),
            ("version: v1alpha1", Format::Other),
            ("## template: jinja\n#!/bin/sh", Format::Other),
            ("#cloud-config-archive\n", Format::Other),
        ] {
            for given in [text.as_bytes().to_vec(), gzip(text.as_bytes())] {
                let bootstrap = Bootstrap::new(given);
                assert_eq!((bootstrap.bytes(), &bootstrap.format), (text.as_bytes(), &format));
            }
        }
    }

    #[test]
    fn what_is_damaged_or_unpacks_beyond_the_limit_stays_as_it_is() {
        let whole = gzip(b"#cloud-config\nruncmd: [a]");
        for packed in [whole[..whole.len() - 4].to_vec(), gzip(&[0; Bootstrap::SIZE_LIMIT + 1])] {
            let bootstrap = Bootstrap::new(packed.clone());
            assert_eq!((bootstrap.bytes(), &bootstrap.format), (&packed[..], &Format::Other));
        }
    }

    #[test]
    fn debug_output_leaves_the_data_out() {
        assert!(!format!("{:?}", Bootstrap::new(vec![77; 4])).contains("77"));
    }
}
