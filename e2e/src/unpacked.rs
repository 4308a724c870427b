//! The distribution's own programs, for checking what we render and for a real SSH server.

use std::{io::Write, path::PathBuf, process::Command};

use crate::cache;

const SCRIPT: &str = include_str!("../scripts/unpack-packages.sh");

/// A folder with `cloud-init`, `netplan`, `ignition-validate`, `promtool`, `sshd` and `ssh-keygen`. Without
/// them a test is skipped, loudly, and never in CI.
pub fn programs() -> Option<PathBuf> {
    let unpack = |folder: &_| {
        cache::run(Command::new("bash").args(["-c", SCRIPT]).current_dir(folder)).map(drop)
    };
    let folder = cache::folder("unpacked", &[SCRIPT], unpack).ok();
    if folder.is_none() {
        let problem = "cannot unpack cloud-init, netplan, Ignition, OpenSSH and promtool; that needs Debian or Ubuntu, after `apt-get update`";
        assert!(std::env::var_os("CI").is_none(), "{problem}");
        // Unlike `eprintln!`, this is not captured.
        let _ = writeln!(
            std::io::stderr(),
            "\n*** SKIPPED, so it has checked NOTHING: {problem} ***\n"
        );
    }
    folder
}
