//! The guests' disk images and mirror, built once from distribution packages.

use std::{fs, os::unix::fs::symlink, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use super::GATEWAY;
use crate::{
    cache,
    tools::{self, Tools},
};

const SCRIPT: &str = include_str!("../../scripts/build-images.sh");
const INSTALLER: &str = include_str!("../../../templates/src/install-kubernetes.sh");

/// Programs that building and running real guests need, and their Debian packages.
const NEEDS: [(&str, &str); 10] = [
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("qemu-img", "qemu-utils"),
    ("ip", "iproute2"),
    ("dnsmasq", "dnsmasq-base"),
    ("mmdebstrap", "mmdebstrap"),
    ("apt-ftparchive", "apt-utils"),
    ("syslinux", "syslinux syslinux-common"),
    ("mcopy", "mtools"),
    ("mkfs.vfat", "dosfstools"),
    ("sfdisk", "fdisk"),
];

/// The folder that `build-images.sh` describes.
pub fn ensure() -> Result<PathBuf> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "real guests need root, for their image and their network namespace"
    );
    let path = std::env::var_os("PATH").unwrap_or_default();
    let missing = NEEDS.iter().filter(|(program, _)| {
        !std::env::split_paths(&path).any(|folder| folder.join(program).exists())
    });
    let missing: Vec<_> = missing.map(|(_, package)| *package).collect();
    ensure!(
        missing.is_empty(),
        "real guests need more programs: apt-get install {}",
        missing.join(" ")
    );

    let tools = Tools::ensure()?;
    let mut programs = Vec::from(
        ["etcd", "kubectl", "kube-apiserver", "kube-controller-manager"]
            .map(|name| tools.path(name)),
    );
    for name in ["kubeadm", "kubelet", "kube-scheduler"] {
        programs.push(tools::kubernetes_program(name)?);
    }
    let mirror = format!("http://{GATEWAY}");
    cache::folder("guests", &[SCRIPT, INSTALLER, &mirror, &format!("{programs:?}")], |folder| {
        eprintln!(
            "Building the guests' images into {}. This happens once, and takes about 3 minutes.",
            folder.display()
        );
        fs::create_dir(folder.join("programs"))?;
        for program in &programs {
            symlink(
                program,
                folder.join("programs").join(program.file_name().unwrap_or_default()),
            )?;
        }
        fs::write(folder.join("build.sh"), SCRIPT)?;
        fs::write(folder.join("installer.sh"), INSTALLER)?;
        // In a mount namespace of its own, an interrupted build leaves nothing mounted in a folder that is later deleted.
        let mut build = Command::new("unshare");
        cache::run(
            build
                .args(["--mount", "bash", "build.sh", "programs", "installer.sh", &mirror])
                .current_dir(folder),
        )
        .map(drop)
    })
}
