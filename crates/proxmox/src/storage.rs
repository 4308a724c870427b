//! Calls that move files to and from a storage.

use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::{
    ByteSize, Client, Error, InvalidValue, NodeName, Params, Route, StorageId, Upid, VmId,
    VolumeId, client::Call, lenient,
};

/// Random, so that no payload holds it by accident. The checksum catches one that does.
macro_rules! boundary {
    () => {
        "capve7f3c1b9e5a2d48d6b0c4e8a1f6937d52"
    };
}

/// What a storage may be allowed to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Content {
    /// VM disks.
    Images,
    /// Disk images to make VM disks from.
    Import,
    Iso,
    Backup,
    Snippets,
}

/// A hash function that Proxmox can verify a download with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ChecksumAlgorithm {
    Md5,
    Sha256,
    Sha512,
}

/// A digest, whose length tells its algorithm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    pub algorithm: ChecksumAlgorithm,
    /// Lower case.
    pub hex: String,
}

impl std::str::FromStr for Checksum {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let lower_case = text.to_ascii_lowercase();
        let (name, digits) = lower_case.split_once(':').unwrap_or(("", &lower_case));
        let algorithm = match (name, hex::decode(digits).map(|digest| digest.len())) {
            ("" | "md5", Ok(16)) => ChecksumAlgorithm::Md5,
            ("" | "sha256", Ok(32)) => ChecksumAlgorithm::Sha256,
            ("" | "sha512", Ok(64)) => ChecksumAlgorithm::Sha512,
            _ => return Err(InvalidValue::new(text, "an MD5, SHA-256 or SHA-512 digest in hex")),
        };
        Ok(Self { algorithm, hex: digits.to_owned() })
    }
}

fn on_storage(route: Route, node: &NodeName, storage: &StorageId) -> Call {
    Call::on(route, node).path("{storage}", storage)
}

impl Client {
    /// Has `node` fetch `url` into `<storage>:import/<file>`. The file appears only once it is
    /// whole and has passed its checksum.
    pub async fn download_image(
        &self,
        node: &NodeName,
        storage: &StorageId,
        file: &str,
        url: &str,
        checksum: Option<&Checksum>,
    ) -> Result<Upid, Error> {
        let params = Params::new()
            .with("content", "import")
            .with("filename", file)
            .with("url", url)
            .with("checksum", checksum.map(|checksum| &checksum.hex))
            .with("checksum-algorithm", checksum.map(|checksum| checksum.algorithm.to_string()));
        self.send(on_storage(Route::Download, node, storage).params(&params)).await
    }

    /// Stores `bytes` as `file` on `node`, replacing any file of that name. `endpoint` is the node
    /// that this client talks to, which does the work. The file is listed while it is still being
    /// copied: only the task tells that it is whole.
    pub async fn upload(
        &self,
        endpoint: &NodeName,
        node: &NodeName,
        file: &VolumeId,
        bytes: &[u8],
    ) -> Result<Upid, Error> {
        self.send_upload(endpoint, node, file, upload_form(file, bytes, bytes)).await
    }

    /// Has Proxmox do all that it does before it answers an upload to `node`. The checksum is wrong
    /// on purpose, so the task fails and stores nothing.
    pub async fn try_upload(
        &self,
        endpoint: &NodeName,
        node: &NodeName,
        file: &VolumeId,
    ) -> Result<(), Error> {
        self.send_upload(endpoint, node, file, upload_form(file, b"trial", b"")).await.map(drop)
    }

    async fn send_upload(
        &self,
        endpoint: &NodeName,
        node: &NodeName,
        file: &VolumeId,
        form: Vec<u8>,
    ) -> Result<Upid, Error> {
        let call = on_storage(Route::Upload, node, &file.storage).served_by(endpoint);
        let content_type = concat!("multipart/form-data; boundary=", boundary!());
        self.send(call.body(content_type, form.into())).await
    }

    /// The volumes of one content type. A type that the storage does not allow lists nothing.
    pub async fn volumes(
        &self,
        node: &NodeName,
        storage: &StorageId,
        content: Content,
    ) -> Result<Vec<VolumeId>, Error> {
        let sized =
            self.list(node, storage, Params::new().with("content", content.to_string())).await?;
        Ok(sized.into_iter().map(|(volume, _)| volume).collect())
    }

    /// The disks that are named for `owner`, each with its size. On a storage of files, Proxmox
    /// takes a fifth of a second for each disk that it lists, so this is far quicker than `volumes`.
    pub async fn disks_of(
        &self,
        node: &NodeName,
        storage: &StorageId,
        owner: VmId,
    ) -> Result<Vec<(VolumeId, ByteSize)>, Error> {
        let filter = Params::new().with("content", Content::Images.to_string()).with("vmid", owner);
        self.list(node, storage, filter).await
    }

    async fn list(
        &self,
        node: &NodeName,
        storage: &StorageId,
        filter: Params,
    ) -> Result<Vec<(VolumeId, ByteSize)>, Error> {
        #[derive(Deserialize)]
        struct Entry {
            volid: VolumeId,
            #[serde(default, deserialize_with = "lenient::number")]
            size: u64,
        }

        let entries: Vec<Entry> =
            self.send(on_storage(Route::Volumes, node, storage).params(&filter)).await?;
        Ok(entries.into_iter().map(|entry| (entry.volid, ByteSize(entry.size))).collect())
    }

    /// Makes a blank raw disk, which is named for `owner`. Fails if there is one of that name.
    pub async fn allocate_volume(
        &self,
        node: &NodeName,
        volume: &VolumeId,
        owner: VmId,
        size: ByteSize,
    ) -> Result<VolumeId, Error> {
        let params = (Params::new().with("vmid", owner).with("filename", volume.file_name()))
            .with("size", format!("{}M", size.0.div_ceil(1 << 20)))
            .with("format", "raw");
        self.send(on_storage(Route::AllocateVolume, node, &volume.storage).params(&params)).await
    }

    /// Deletes a file, even one that a VM uses. A missing file counts as deleted.
    pub async fn delete_volume(&self, node: &NodeName, volume: &VolumeId) -> Result<Upid, Error> {
        self.send(on_storage(Route::DeleteVolume, node, &volume.storage).path("{volume}", volume))
            .await
    }
}

/// Written by hand, because Proxmox's parser needs this order, this capitalisation and a known length.
/// The checksum is that of `expected`.
fn upload_form(file: &VolumeId, bytes: &[u8], expected: &[u8]) -> Vec<u8> {
    const PART: &str = concat!("--", boundary!(), "\r\nContent-Disposition: form-data; name=");
    let content = if file.name.starts_with("iso/") { Content::Iso } else { Content::Import };
    let file =
        file.file_name().replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
    let checksum = hex::encode(Sha256::digest(expected));
    let head = format!(
        "{PART}\"content\"\r\n\r\n{content}\r\n\
         {PART}\"checksum-algorithm\"\r\n\r\nsha256\r\n\
         {PART}\"checksum\"\r\n\r\n{checksum}\r\n\
         {PART}\"filename\"; filename=\"{file}\"\r\n\
         Content-Type: application/octet-stream\r\n\r\n"
    );
    [head.as_bytes(), bytes, concat!("\r\n--", boundary!(), "--\r\n").as_bytes()].concat()
}
