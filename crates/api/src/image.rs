//! Where a machine's root disk comes from.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// A disk image that a Proxmox node downloads, once for each storage.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!has(self.checksumType) || !has(self.checksum) || size(self.checksum) in [0, self.checksumType.startsWith('md5') ? 32 : self.checksumType.startsWith('sha256') ? 64 : 128]").message("does not have the length of its checksumType").field_path(".checksum"))]
pub struct Image {
    /// The HTTP or HTTPS URL of an uncompressed qcow2, raw or vmdk image.
    #[schemars(length(max = 4096))]
    #[x_kube(validation = Rule::new("self.matches('^https?://[^ ]+$')").message("must be an HTTP or HTTPS URL"))]
    #[x_kube(validation = Rule::new("!self.matches('^[^?]*[.](gz|xz|zst|bz2|lzo|zip)([?].*)?$')").message("Proxmox cannot import a compressed image; unpack it and serve that"))]
    pub url: String,
    /// The file's MD5, SHA-256 or SHA-512 digest in hex. Without one the download is not verified,
    /// and a changed file at the same URL is not noticed.
    #[schemars(length(max = 128))]
    #[x_kube(validation = Rule::new("size(self) in [0, 32, 64, 128] && self.matches('^[0-9a-fA-F]*$')").message("must be an MD5, SHA-256 or SHA-512 digest: 32, 64 or 128 hex digits"))]
    pub checksum: Option<String>,
    /// The algorithm that the checksum must be of. Default: the one that its length tells.
    pub checksum_type: Option<ChecksumType>,
    /// The file's format. Default: the one that the URL's extension tells, with `.img` taken for qcow2.
    pub format: Option<ImageFormat>,
}

/// A hash function, by its own name or its tool's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ChecksumType {
    Sha256,
    Sha256sum,
    Sha512,
    Sha512sum,
    Md5,
    Md5sum,
}

/// A disk image format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ImageFormat {
    Qcow2,
    Raw,
    Vmdk,
}
