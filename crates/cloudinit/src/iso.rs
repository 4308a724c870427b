//! Packs files as an ISO 9660 image that cloud-init's NoCloud source finds.

use std::io::Cursor;

use hadris_iso::{
    read::PathSeparator,
    write::{
        InputEntry, InputTree, IsoCreationError, IsoImageWriter,
        options::{CreationFeatures, IsoFormatOptions},
    },
};

const SECTOR: usize = 2048;

#[derive(Debug, thiserror::Error)]
#[error("cannot pack the cloud-init seed: {0}")]
pub struct IsoError(IsoCreationError);

pub fn pack(files: impl IntoIterator<Item = (&'static str, Vec<u8>)>) -> Result<Vec<u8>, IsoError> {
    let entries =
        files.into_iter().map(|(name, contents)| InputEntry::file(name, contents)).collect();
    let options = IsoFormatOptions {
        volume_name: "cidata".to_owned(),
        system_id: None,
        volume_set_id: None,
        publisher_id: None,
        preparer_id: None,
        application_id: None,
        sector_size: SECTOR,
        path_separator: PathSeparator::ForwardSlash,
        // Plain ISO 9660 has neither lower case nor hyphens.
        features: CreationFeatures::extensions(),
        strict_charset: false,
    };
    let mut image = Cursor::new(Vec::new());
    IsoImageWriter::create(
        &mut image,
        InputTree::new(PathSeparator::ForwardSlash, entries),
        options,
    )
    .map_err(IsoError)?;
    let mut image = image.into_inner();
    image.resize(image.len().next_multiple_of(SECTOR), 0);
    Ok(image)
}
