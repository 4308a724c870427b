//! A back end that really downloads images, keeps disks and boots guests, with `qemu-img` and QEMU.
//!
//! The VMs' bridges must exist where the simulator runs. Give it a network namespace of its own.

mod command_line;
mod guest;
mod socket;

use std::{fs::File, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::{fs, process::Command};
use url::{Host, Url};

use self::guest::QemuGuest;
use crate::{Backend, DiskId, DiskSource, Guest, Launch, Medium};

pub struct Qemu {
    /// The folder for disks and inserted media.
    pub folder: PathBuf,
    /// The folder for each VM's serial console.
    pub logs: PathBuf,
    /// The process group that QEMU joins, for a supervisor that ends it.
    pub process_group: i32,
}

impl Qemu {
    fn disk(&self, DiskId(id): DiskId) -> String {
        self.folder.join(format!("disk-{id}.qcow2")).display().to_string()
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

/// Whether KVM can run our guests. The device alone may serve only paravirtual ones.
fn has_kvm() -> bool {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

async fn qemu_img(arguments: &[&str]) -> Result<(), String> {
    let output = Command::new("qemu-img").args(arguments).kill_on_drop(true).output().await;
    let output = output.map_err(|error| format!("cannot run qemu-img: {error}"))?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

#[async_trait]
impl Backend for Qemu {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        let run = self.folder.join(uuid::Uuid::new_v4().simple().to_string());
        fs::create_dir_all(&run).await.map_err(text)?;
        let mut files = Vec::new();
        for drive in &vm.drives {
            files.push(match &drive.medium {
                Medium::Disk(id, _) => Some(self.disk(*id)),
                Medium::Cdrom(medium) => {
                    guest::store_medium(&run, &drive.key, medium.as_deref()).await?
                }
            });
        }
        for bridge in vm.nics.iter().filter_map(|nic| nic.bridge.as_ref()) {
            let script = run.join(format!("up-{bridge}"));
            fs::write(&script, format!("#!/bin/sh\nexec ip link set \"$1\" master {bridge} up\n"))
                .await
                .map_err(text)?;
            fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).await.map_err(text)?;
        }

        let log = self.logs.join(format!(
            "console-{}.log",
            vm.config.get("name").map_or("unnamed", String::as_str)
        ));
        let log = File::options().create(true).append(true).open(log).map_err(text)?;
        let mut command = Command::new("qemu-system-x86_64");
        command
            .args(command_line::arguments(&vm, &files, &socket::names(&run), has_kvm())?)
            .current_dir(&run);
        command
            .stdin(std::process::Stdio::null())
            .stdout(log.try_clone().map_err(text)?)
            .stderr(log);
        let child = command.process_group(self.process_group).kill_on_drop(true).spawn();
        Ok(Arc::new(
            QemuGuest::attach(child.map_err(|error| format!("cannot run QEMU: {error}"))?, run)
                .await?,
        ))
    }

    /// Fetches from loopback only, so that a URL from an example can never reach its host.
    async fn download(&self, url: &str) -> Option<Bytes> {
        let url = Url::parse(url).ok().filter(
            |url| matches!(url.host(), Some(Host::Ipv4(address)) if address.is_loopback()),
        )?;
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_certs_only([]);
        client.build().ok()?.get(url).send().await.ok()?.error_for_status().ok()?.bytes().await.ok()
    }

    async fn make_disk(&self, disk: DiskId, source: DiskSource, size: u64) -> Result<(), String> {
        fs::create_dir_all(&self.folder).await.map_err(text)?;
        let path = self.disk(disk);
        match source {
            DiskSource::Blank => qemu_img(&["create", "-f", "qcow2", &path, "0"]).await?,
            DiskSource::Copy(original) => {
                qemu_img(&["convert", "-U", "-O", "qcow2", &self.disk(original), &path]).await?
            }
            DiskSource::Base(original) => {
                let backing = format!("{path}.base");
                fs::hard_link(self.disk(original), &backing).await.map_err(text)?;
                let backing = std::path::absolute(backing).map_err(text)?.display().to_string();
                qemu_img(&["create", "-f", "qcow2", "-F", "qcow2", "-b", &backing, &path]).await?
            }
            DiskSource::Image(bytes, format) => {
                let file = format!("{path}.import");
                fs::write(&file, bytes).await.map_err(text)?;
                let converted =
                    qemu_img(&["convert", "-f", &format, "-O", "qcow2", &file, &path]).await;
                fs::remove_file(file).await.map_err(text).and(converted)?;
            }
        }
        self.resize_disk(disk, size).await
    }

    /// Grows a disk. Fails on a running VM, whose disk QEMU has locked.
    async fn resize_disk(&self, disk: DiskId, size: u64) -> Result<(), String> {
        qemu_img(&["resize", "-f", "qcow2", &self.disk(disk), &size.to_string()]).await
    }

    async fn free_disk(&self, disk: DiskId) {
        for ending in ["", ".base"] {
            let _ = fs::remove_file(self.disk(disk) + ending).await;
        }
    }
}
