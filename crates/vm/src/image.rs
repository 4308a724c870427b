//! A cloud image, and the name of its file on a storage.

use capve_proxmox::{Checksum, InvalidValue, StorageId, VolumeId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::Url;

/// The formats that Proxmox can import. It takes a file's extension at its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFormat {
    Qcow2,
    Raw,
    Vmdk,
}

/// An image with no checksum may change, so it gets a new ID this often, in seconds.
const UNVERIFIED_TTL: u64 = 24 * 3600;

/// What a downloaded file and the base templates of an image have in their names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ImageId(String);

impl ImageId {
    const BYTES: usize = 12;

    /// `now` is in seconds since 1970.
    pub(crate) fn new(place: &str, checksum: Option<&Checksum>, now: u64) -> Self {
        let edition = checksum.map_or((now / UNVERIFIED_TTL).to_string(), |sum| sum.hex.clone());
        Self(hex::encode(&Sha256::digest(format!("{place}\n{edition}"))[..Self::BYTES]))
    }

    /// The ID of the prepared image that `recipe` gives in `namespace`. Namespaces share none, as
    /// whoever controls a builder decides what is in the image.
    pub fn of_recipe(recipe: &str, namespace: &str) -> Self {
        let digest = Sha256::digest(format!("prepared\n{namespace}\n{recipe}"));
        Self(hex::encode(&digest[..Self::BYTES]))
    }

    /// The one that `name` ends in, after a hyphen.
    pub(crate) fn ending(name: &str) -> Option<Self> {
        let (_, id) = name.rsplit_once('-')?;
        (hex::decode(id).ok()?.len() == Self::BYTES).then(|| Self(id.to_owned()))
    }

    /// The image in `volume`, if that is named as our downloads are.
    pub fn of_download(volume: &VolumeId) -> Option<Self> {
        Self::ending(volume.name.strip_prefix("import/capve-")?.rsplit_once('.')?.0)
    }
}

impl std::fmt::Display for ImageId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// An image to download. Its URL may hold a signature, so messages name its `file` instead.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    pub url: String,
    pub checksum: Option<Checksum>,
    /// Differs for every URL and checksum, and is recognisable to an administrator.
    pub file: String,
    pub id: ImageId,
}

impl Image {
    /// The image at `url`. With no `format`, the URL's extension tells; distributions name their
    /// qcow2 images `.img`.
    pub fn new(
        url: &str,
        checksum: Option<Checksum>,
        format: Option<ImageFormat>,
        now: u64,
    ) -> Result<Self, InvalidValue> {
        let invalid = |expected| InvalidValue::unquoted("the URL", expected);
        let url =
            Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| invalid("an HTTP or HTTPS URL"))?;
        let name = url.path().rsplit('/').next().unwrap_or_default();
        let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
        let implied = extension.to_lowercase().replace("img", "qcow2");
        let extension = match (implied.as_str(), format) {
            ("gz" | "xz" | "zst" | "bz2" | "lzo" | "zip", _) => {
                return Err(invalid(
                    "of an uncompressed image, which Proxmox needs; unpack it and serve that",
                ));
            }
            (_, Some(ImageFormat::Qcow2)) | ("qcow2", None) => "qcow2",
            (_, Some(ImageFormat::Raw)) | ("raw", None) => "raw",
            (_, Some(ImageFormat::Vmdk)) | ("vmdk", None) => "vmdk",
            _ => {
                return Err(invalid(
                    "of a qcow2, raw or vmdk disk image; if it is, set image.format",
                ));
            }
        };

        // Read as another format, the same file is another disk.
        let place =
            if extension == implied { url.to_string() } else { format!("{url} {extension}") };
        let id = ImageId::new(&place, checksum.as_ref(), now);
        let stem: String = stem
            .chars()
            .filter(|c| c.is_ascii_alphanumeric() || "-_.".contains(*c))
            .take(60)
            .collect();
        let file = format!("capve-{stem}-{id}.{extension}");
        Ok(Self { url: url.into(), checksum, file, id })
    }

    /// The URL without its login and its query.
    pub fn public_url(&self) -> String {
        let public = |url: Url| format!("{}{}", url.origin().ascii_serialization(), url.path());
        Url::parse(&self.url).map(public).unwrap_or_default()
    }

    /// The file's format, by Proxmox's name.
    pub fn extension(&self) -> &str {
        self.file.rsplit('.').next().unwrap_or_default()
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
        Image::new(url, checksum.map(|hex| hex.parse().unwrap()), format, 0).map(|image| image.file)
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
        let id = |format| Image::new(url, None, format, 0).unwrap().id;
        assert!(id(None) == id(Some(ImageFormat::Qcow2)) && id(None) != id(Some(ImageFormat::Raw)));
        assert_ne!(file(url, None, None), file("https://b.example/x.img", None, None));
    }

    #[test]
    fn only_a_file_with_a_checksum_keeps_its_name_for_ever() {
        let on = |checksum: Option<&str>, now| {
            Image::new(
                "https://a.example/x.img",
                checksum.map(|hex| hex.parse().unwrap()),
                None,
                now,
            )
            .unwrap()
        };
        let verified = on(Some(&"ab".repeat(16)), 1 << 40);
        assert_eq!(verified.file, "capve-x-2004e1095878c8a11e9b8aec.qcow2");
        assert_eq!(
            ImageId::of_download(&verified.volume(&"s1".parse().unwrap())),
            Some(verified.id)
        );
        assert_eq!(on(None, 0), on(None, UNVERIFIED_TTL - 1));
        assert_ne!(on(None, 0).file, on(None, UNVERIFIED_TTL).file);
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
