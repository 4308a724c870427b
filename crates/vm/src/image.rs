//! A cloud image, and the name of its file on a storage.

use capve_proxmox::{Checksum, InvalidValue, StorageId, VolumeId};
use sha2::{Digest, Sha256};
use url::Url;

/// The formats that Proxmox can import. It takes a file's extension at its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFormat {
    Qcow2,
    Raw,
    Vmdk,
}

/// An image to download. Its URL may hold a signature, so messages name its `file` instead.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    pub url: String,
    pub checksum: Option<Checksum>,
    /// Differs for every URL and checksum, and is recognisable to an administrator.
    pub file: String,
}

impl Image {
    /// With no `format`, the URL's extension tells. Distributions name their qcow2 images `.img`.
    pub fn new(
        url: &str,
        checksum: Option<Checksum>,
        format: Option<ImageFormat>,
    ) -> Result<Self, InvalidValue> {
        let invalid = |expected| InvalidValue::unquoted("the URL", expected);
        let url =
            Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| invalid("an HTTP or HTTPS URL"))?;
        let name = url.path().rsplit('/').next().unwrap_or_default();
        let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
        let extension = match (extension.to_lowercase().as_str(), format) {
            ("gz" | "xz" | "zst" | "bz2" | "lzo" | "zip", _) => {
                return Err(invalid(
                    "of an uncompressed image, which Proxmox needs; unpack it and serve that",
                ));
            }
            (_, Some(ImageFormat::Qcow2)) | ("img" | "qcow2", None) => "qcow2",
            (_, Some(ImageFormat::Raw)) | ("raw", None) => "raw",
            (_, Some(ImageFormat::Vmdk)) | ("vmdk", None) => "vmdk",
            _ => {
                return Err(invalid(
                    "of a qcow2, raw or vmdk disk image; if it is, set image.format",
                ));
            }
        };

        let key = Sha256::digest(format!(
            "{url}\n{}",
            checksum.as_ref().map_or("", |checksum| &checksum.hex)
        ));
        let stem: String = stem
            .chars()
            .filter(|c| c.is_ascii_alphanumeric() || "-_.".contains(*c))
            .take(60)
            .collect();
        let file = format!("capve-{stem}-{}.{extension}", hex::encode(&key[..12]));
        Ok(Self { url: url.into(), checksum, file })
    }

    /// Whether `volume` is named as our downloads are.
    pub fn is_download(volume: &VolumeId) -> bool {
        volume.name.starts_with("import/capve-")
    }

    /// The URL without its login and its query.
    pub fn public_url(&self) -> String {
        let public = |url: Url| format!("{}{}", url.origin().ascii_serialization(), url.path());
        Url::parse(&self.url).map(public).unwrap_or_default()
    }

    pub fn volume(&self, storage: &StorageId) -> VolumeId {
        VolumeId { storage: storage.clone(), name: format!("import/{}", self.file) }
    }
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(
        url: &str,
        checksum: Option<&str>,
        format: Option<ImageFormat>,
    ) -> Result<String, InvalidValue> {
        Image::new(url, checksum.map(|hex| hex.parse().unwrap()), format).map(|image| image.file)
    }

    #[test]
    fn an_img_is_stored_as_qcow2_unless_the_format_is_given() {
        let stored = file("https://a.example/noble.img?sig=secret", None, None).unwrap();
        assert!(stored.starts_with("capve-noble-") && stored.ends_with(".qcow2"), "{stored}");
        assert!(
            file("https://a.example/disk.img", None, Some(ImageFormat::Raw))
                .unwrap()
                .ends_with(".raw")
        );
    }

    #[test]
    fn another_url_or_checksum_is_another_file() {
        let (url, lower, upper) = ("https://a.example/x.img", "ab".repeat(16), "AB".repeat(16));
        assert_eq!(file(url, Some(&lower), None), file(url, Some(&upper), None));
        assert_ne!(file(url, Some(&lower), None), file(url, None, None));
        assert_ne!(file(url, None, None), file("https://b.example/x.img", None, None));
    }

    #[test]
    fn what_proxmox_cannot_import_is_refused() {
        for url in [
            "https://a.example/x.qcow2.xz",
            "https://a.example/x.iso",
            "ftp://a.example/x.img",
            "x.img",
        ] {
            assert!(file(url, None, None).is_err(), "{url}");
        }
    }
}
