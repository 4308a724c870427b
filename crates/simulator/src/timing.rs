//! How long things take. Uploads and listings follow Proxmox's own daemons; the rest is assumed.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Timing {
    /// How long a request occupies one of a node's three workers.
    pub request: Duration,
    pub download: Duration,
    /// Allocating, freeing or link-cloning one disk, under the storage's lock.
    pub allocate: Duration,
    /// The rest of importing or fully cloning one disk.
    pub copy: Duration,
    /// The rest of link-cloning one.
    pub link: Duration,
    /// An upload's task.
    pub upload: Duration,
    /// How long the SSH commands of an upload to another node hold a worker of the endpoint.
    pub ssh: Duration,
    /// Looking into one disk, for the listing of a storage that has its disks in files.
    pub inspect: Duration,
    /// A resize, or the removal of a file.
    pub small_task: Duration,
    pub start: Duration,
    pub shutdown: Duration,
    /// The rest of destroying a VM, once its disks are freed.
    pub destroy: Duration,
    /// A migration, without its local volumes.
    pub migrate: Duration,
    /// What each local volume adds to a migration.
    pub migrate_disk: Duration,
    /// The time from a start until the agent of an [`crate::IdleGuests`] guest answers.
    pub agent: Duration,
    pub sample_interval: Duration,
}

/// Quick timings, for tests and demos.
impl Default for Timing {
    fn default() -> Self {
        let ms = Duration::from_millis;
        Self {
            request: ms(2),
            download: ms(1500),
            allocate: ms(100),
            copy: ms(1000),
            link: ms(0),
            upload: ms(100),
            ssh: ms(150),
            inspect: ms(2),
            small_task: ms(100),
            start: ms(300),
            shutdown: ms(0),
            destroy: ms(100),
            migrate: ms(2000),
            migrate_disk: ms(1000),
            agent: ms(3000),
            sample_interval: ms(10_000),
        }
    }
}

impl Timing {
    /// The timings that `make bench` assumes of a real host.
    pub fn benchmark() -> Self {
        let ms = Duration::from_millis;
        Self {
            request: ms(10),
            download: ms(5000),
            allocate: ms(500),
            copy: ms(19_500),
            link: ms(500),
            upload: ms(400),
            ssh: ms(1500),
            inspect: ms(200),
            small_task: ms(500),
            start: ms(2000),
            shutdown: ms(3000),
            destroy: ms(1500),
            migrate_disk: ms(19_500),
            agent: ms(30_000),
            ..Self::default()
        }
    }

    /// Each duration, by its name on the command line.
    pub fn named(&mut self) -> [(&'static str, &mut Duration); 16] {
        [
            ("request", &mut self.request),
            ("download", &mut self.download),
            ("allocate", &mut self.allocate),
            ("copy", &mut self.copy),
            ("link", &mut self.link),
            ("upload", &mut self.upload),
            ("ssh", &mut self.ssh),
            ("inspect", &mut self.inspect),
            ("small-task", &mut self.small_task),
            ("start", &mut self.start),
            ("shutdown", &mut self.shutdown),
            ("destroy", &mut self.destroy),
            ("migrate", &mut self.migrate),
            ("migrate-disk", &mut self.migrate_disk),
            ("agent", &mut self.agent),
            ("sample-interval", &mut self.sample_interval),
        ]
    }
}
