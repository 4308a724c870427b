//! Where the guest mounts its data disks.

use capve_api::disk::Filesystem;
use capve_cloudinit::Mount;
use capve_vm::Disk;

use crate::{CommonSpec, SpecError};

/// The folders that the system is using by the time that a disk could be mounted.
const IN_USE: [&str; 14] = [
    "/bin",
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/tmp",
    "/usr",
    "/var",
    "/var/lib",
    "/var/lib/cloud",
];

impl CommonSpec {
    /// The mounts, each before those beneath it.
    pub(crate) fn mounts(&self) -> Result<Vec<Mount>, SpecError> {
        let mut mounts = Vec::<Mount>::new();
        for disk in self.disks.iter().map(|entry| &entry.disk) {
            let invalid = |problem: &str| {
                SpecError::invalid(&format!("disks[{}].mountPoint", disk.name), problem)
            };
            let path = match (&disk.mount_point, disk.filesystem) {
                (Some(path), _) => path.trim_end_matches('/'),
                (None, Some(_)) => return Err(invalid("a disk with a file system needs one")),
                (None, None) => continue,
            };
            if IN_USE.contains(&path) {
                return Err(invalid("the system uses that folder while it boots; choose another"));
            }
            if mounts.iter().any(|other| other.path == path) {
                return Err(invalid("another disk is mounted there; choose another"));
            }
            mounts.push(Mount {
                serial: Disk::serial_for(&disk.name),
                filesystem: disk.filesystem.unwrap_or(Filesystem::Ext4).into(),
                path: path.to_owned(),
            });
        }
        mounts.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(mounts)
    }
}

#[cfg(test)]
mod tests {
    use capve_cloudinit::Bootstrap;
    use serde_json::json;

    use crate::{SeedInputs, common::tests::common};

    #[test]
    fn a_disk_is_mounted_before_those_beneath_it() {
        let disks = json!([
            {"name": "inner", "mountPoint": "/data/logs", "filesystem": "xfs"},
            {"name": "blank"}, {"name": "outer", "mountPoint": "/data/"},
        ]);
        let mounts = common(json!({"disks": disks})).mounts().unwrap();
        assert_eq!(
            Vec::from_iter(mounts.iter().map(|it| (&*it.serial, it.filesystem, &*it.path))),
            [("capve-outer", "ext4", "/data"), ("capve-inner", "xfs", "/data/logs")]
        );
    }

    #[test]
    fn a_mount_that_could_not_work_is_refused() {
        for (disks, bootstrap, cause) in [
            (json!([{"name": "a", "filesystem": "xfs"}]), "#cloud-config", "needs one"),
            (json!([{"name": "a", "mountPoint": "/var/"}]), "#cloud-config", "while it boots"),
            (
                json!([{"name": "a", "mountPoint": "/a"}, {"name": "b", "mountPoint": "/a/"}]),
                "#cloud-config",
                "another disk",
            ),
            (json!([{"name": "a", "mountPoint": "/a"}]), "version: v1alpha1", "not cloud-config"),
        ] {
            let made =
                SeedInputs::new(&common(json!({"disks": disks})), Bootstrap::new(bootstrap.into()));
            let error = made.err().unwrap().to_string();
            assert!(error.contains(cause) && error.contains("mountPoint"), "{error}");
        }
    }
}
