//! Just enough of the disk image formats to judge a file as `qemu-img info` would.

use bytes::Bytes;

use crate::error::{Result, die};

const QCOW2_MAGIC: &[u8] = b"QFI\xfb";
const VMDK_MAGIC: &[u8] = b"KDMV";

/// The header of a qcow2 image of `virtual_size` bytes: a stand-in for guests that never read their disk.
pub fn blank_qcow2(virtual_size: u64) -> Bytes {
    let (version, no_backing_file, cluster_bits) =
        (3u32.to_be_bytes(), [0; 12], 16u32.to_be_bytes());
    [QCOW2_MAGIC, &version, &no_backing_file, &cluster_bits, &virtual_size.to_be_bytes()]
        .concat()
        .into()
}

/// The size of the disk in `bytes`. Its `format` is declared, and never guessed from the content.
pub fn virtual_size(file: &str, format: &str, bytes: &[u8]) -> Result<u64> {
    let field = |at: usize| bytes.get(at..at + 8).and_then(|field| <[u8; 8]>::try_from(field).ok());
    match (format, field(8), field(12), field(24)) {
        ("raw", ..) => Ok(bytes.len() as u64),
        ("qcow2", Some(backing_file), _, Some(size)) if bytes.starts_with(QCOW2_MAGIC) => {
            if backing_file != [0; 8] {
                die!("backing file not allowed for untrusted image '{file}'!");
            }
            Ok(u64::from_be_bytes(size))
        }
        ("vmdk", _, Some(sectors), _) if bytes.starts_with(VMDK_MAGIC) => {
            Ok(u64::from_le_bytes(sectors).saturating_mul(512))
        }
        _ => die!("qemu-img: Could not open '{file}': Image is not in {format} format"),
    }
}
