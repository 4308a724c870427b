//! What is in each disk, and where it came from.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{DiskId, DiskSource};

/// The largest raw file whose bytes its disk keeps.
const SMALL: usize = 16 << 20;

/// The life of one disk, or of its copy in a backup.
#[derive(Clone, Debug)]
pub struct LoggedDisk {
    pub id: DiskId,
    /// The disk that it was copied, cloned, backed up or restored from.
    pub copy_of: Option<DiskId>,
    pub made: DiskEvent,
    pub freed: Option<DiskEvent>,
}

/// Who made or freed a disk.
#[derive(Clone, Debug)]
pub struct DiskEvent {
    /// The time, counted from the simulator's start.
    pub second: f64,
    pub user: String,
    /// The disk's volume ID at that time.
    pub volid: String,
}

#[derive(Default)]
pub struct Disks {
    pub log: BTreeMap<DiskId, LoggedDisk>,
    contents: BTreeMap<DiskId, Bytes>,
}

impl Disks {
    pub fn record(&mut self, id: DiskId, made: DiskEvent, source: &DiskSource) {
        let (copy_of, contents) = match source {
            DiskSource::Image(bytes, format) if format == "raw" && bytes.len() <= SMALL => {
                (None, Some(bytes.clone()))
            }
            DiskSource::Blank | DiskSource::Image(..) => (None, None),
            DiskSource::Copy(original) | DiskSource::Base(original) => {
                (Some(*original), self.contents(*original))
            }
        };
        self.contents.extend(contents.map(|bytes| (id, bytes)));
        self.log.insert(id, LoggedDisk { id, copy_of, made, freed: None });
    }

    pub fn record_freed(&mut self, id: DiskId, freed: DiskEvent) {
        self.contents.remove(&id);
        self.log.entry(id).and_modify(|disk| disk.freed = Some(freed));
    }

    /// The bytes of the small raw file that the disk stems from, if any.
    pub fn contents(&self, id: DiskId) -> Option<Bytes> {
        self.contents.get(&id).cloned()
    }
}
