//! A real SSH server, and a Proxmox whose snippets are in a folder that it writes to.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use capve_e2e::{
    proxmox::Proxmox,
    sshd::{self, Sshd},
    unpacked,
};
use capve_preflight::role::SnippetStorages;
use serde_json::{Value, json};

use super::labs;

pub struct SnippetHost {
    pub sshd: Sshd,
    /// Where the storage is to be made.
    pub storage: PathBuf,
}

impl SnippetHost {
    /// `None` where there is no OpenSSH to be had.
    pub async fn start(name: &str) -> Option<Self> {
        let programs = tokio::task::spawn_blocking(unpacked::programs).await.unwrap()?;
        let folder = labs::folder(&format!("sshd-{name}"));
        Some(Self {
            sshd: Sshd::start(&programs, &folder).await.unwrap(),
            storage: folder.join("storage"),
        })
    }

    /// Lets `proxmox`'s token make the storage, and returns the fields of a ProxmoxCluster that uses it.
    pub fn serve(&self, proxmox: &Proxmox) -> Value {
        proxmox.simulator.use_real_folder(&self.storage);
        proxmox
            .change_role(|setup| {
                (setup.snippet_storages, setup.bootstrap_results) = (SnippetStorages::Any, true)
            })
            .unwrap();
        let ssh = json!({"port": self.sshd.port, "fingerprints": [self.sshd.fingerprint]});
        json!({"bootstrapDelivery": "Snippets", "storage": {"path": self.storage}, "serverRef": {"ssh": ssh}})
    }

    /// The Secret's keys for a login with a new key.
    pub fn login(&self) -> Value {
        let key = self.sshd.authorize(&["-t", "ed25519"]).unwrap();
        json!({"PROXMOX_SSH_USER": sshd::USER, "PROXMOX_SSH_PRIVATE_KEY": key})
    }

    /// Whether the folder has the file that keeps Proxmox from removing it.
    pub fn is_kept(&self) -> bool {
        self.storage.join("snippets/.keep").exists()
    }

    /// The ending and mode of each snippet, as in `user 600`.
    pub fn files(&self) -> Vec<String> {
        let all = fs::read_dir(self.storage.join("snippets")).unwrap().flatten();
        let files = all.filter(|file| file.file_name() != ".keep").map(|file| {
            let mode = file.metadata().map_or(0, |about| about.permissions().mode() & 0o777);
            format!("{} {mode:o}", file.path().extension().unwrap_or_default().display())
        });
        let mut files = Vec::from_iter(files);
        files.sort();
        files
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.sshd.process.log).unwrap()
    }
}
