//! Downloads each image once for each storage, however many VMs wait for it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::ExponentialBackoff;
use capve_proxmox::{Content, NodeName, TaskFilter, TaskOutcome, VolumeId};
use capve_vm::{Image, ImageId};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Images;
use crate::{
    Wake,
    backoff::doubling,
    error::{Error, Operation},
    intervals::POLL_INTERVAL,
    tasks::Task,
};

/// How long a file that was seen is taken to be still there.
const PRESENCE_TTL: Duration = Duration::from_secs(30);
/// A failed download may have moved gigabytes, so the pause doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(900);

/// A file; with no node, on a shared storage.
type Key = (Option<NodeName>, VolumeId);

pub enum Fetch {
    Done,
    /// The download is under way, with the percentage that is done if that is known.
    UnderWay(Option<u8>),
}

#[derive(Default)]
pub struct Downloads(Mutex<HashMap<Key, Arc<tokio::sync::Mutex<Entry>>>>);

#[derive(Default)]
struct Entry {
    seen: Option<Instant>,
    download: Option<Arc<Task>>,
    /// The last failure, and when the download may be tried again.
    failure: Option<(Error, Instant)>,
    pauses: Option<ExponentialBackoff>,
}

impl Downloads {
    pub(super) fn nodes_with(&self, image: &ImageId) -> Vec<NodeName> {
        let entries = self.0.lock();
        let files = entries.iter().filter(|((_, file), entry)| {
            ImageId::of_download(file).as_ref() == Some(image)
                && entry.try_lock().is_ok_and(|entry| entry.seen.is_some())
        });
        files.filter_map(|((node, _), _)| node.clone()).collect()
    }
}

impl Images {
    pub async fn has_image(
        &self,
        node: &NodeName,
        volume: &VolumeId,
    ) -> Result<bool, capve_proxmox::Error> {
        let content = if volume.name.starts_with("iso/") { Content::Iso } else { Content::Import };
        Ok(self.reader.client.volumes(node, &volume.storage, content).await?.contains(volume))
    }

    /// Has the image downloaded unless it is at `volume`, and then `wake` called.
    pub(super) async fn fetch_image(
        &self,
        node: &NodeName,
        volume: &VolumeId,
        image: &Image,
        wake: &Wake,
    ) -> Result<Fetch, Error> {
        let shared = self.reader.inventory(POLL_INTERVAL).await?.is_shared(&volume.storage);
        let entry = self
            .downloads
            .0
            .lock()
            .entry(((!shared).then(|| node.clone()), volume.clone()))
            .or_default()
            .clone();
        let mut entry = entry.lock().await;
        loop {
            if let Some(task) = entry.download.clone() {
                let Some(end) = task.end(wake) else { return Ok(Fetch::UnderWay(task.percent())) };
                entry.download = None;
                entry.conclude(&task, end?);
            }
            if entry.seen.is_some_and(|seen| seen.elapsed() < PRESENCE_TTL) {
                return Ok(Fetch::Done);
            }
            if let Some((error, retry_at)) = &entry.failure
                && Instant::now() < *retry_at
            {
                return Err(error.clone());
            }

            // Tasks first: a download that ends between the two calls is then among the files.
            let running =
                self.reader.client.tasks(node, TaskFilter::RunningOfKind("download")).await?;
            let running = running
                .into_iter()
                .find(|task| task.upid.subject == image.file && task.outcome().is_none());
            // A listed file is whole, and has passed the checksum that its name comes from.
            if self.has_image(node, volume).await? {
                entry.seen = Some(Instant::now());
                continue;
            }
            let upid = match running {
                Some(task) => task.upid,
                None => (self.reader.client.download_image(
                    node,
                    &volume.storage,
                    &image.file,
                    &image.url,
                    image.checksum.as_ref(),
                ))
                .await
                .map_err(|cause| Error::Request { operation: Operation::Download, cause })?,
            };
            entry.download = Some(self.tasks.watch(upid, None));
        }
    }
}

impl Entry {
    fn conclude(&mut self, task: &Task, outcome: TaskOutcome) {
        match outcome {
            TaskOutcome::Succeeded { .. } => {
                *self = Self { seen: Some(Instant::now()), ..Self::default() }
            }
            TaskOutcome::Failed(cause) => {
                let error = Error::Task {
                    operation: Operation::Download,
                    node: task.upid.node.clone(),
                    cause,
                };
                let pauses =
                    self.pauses.get_or_insert_with(|| doubling(FIRST_PAUSE, LONGEST_PAUSE));
                let pause = pauses.next().unwrap_or(LONGEST_PAUSE);
                self.failure = Some((error, Instant::now() + pause));
            }
        }
    }
}
