//! The commands that format and mount data disks.
//!
//! cloud-init's own `fs_setup` needs a device's path, which differs between buses and between
//! releases of Proxmox. The serial number does not.

use serde_json::{Value, json};

use crate::CloudConfig;

/// A data disk that the guest is to mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub serial: String,
    pub filesystem: &'static str,
    pub path: String,
}

/// Puts the commands for `mounts` before every other of `config`, so that files are written to the
/// disks and not beneath them.
pub fn add_mounts(config: &mut CloudConfig, mounts: &[Mount]) {
    if mounts.is_empty() {
        return;
    }
    let mut commands = Vec::new();
    for Mount { serial, filesystem, path } in mounts {
        let script = include_str!("mount-disk.sh");
        commands.push(json!([
            "cloud-init-per",
            "instance",
            serial,
            "sh",
            "-c",
            script,
            "mount-disk",
            serial,
            filesystem,
            path
        ]));
        // All commands are one script, and only its exit status counts for cloud-init.
        commands.push(json!("test $? = 0 || exit 1"));
    }
    if let Some(Value::Array(own)) = config.remove("bootcmd") {
        commands.extend(own);
    }
    config.insert("bootcmd".to_owned(), commands.into());
}
