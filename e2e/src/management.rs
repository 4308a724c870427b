//! A management cluster with no containers: Kubernetes, Cluster API and CAPVE as host processes.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddrV4},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use capve_manifests::{PLACEHOLDER_IMAGE, write_repository};

use crate::{
    Guests, Process, Shell,
    kubernetes::{ApiServer, Host},
    persistent_state::PersistentState,
    pki::{self, Pair},
    providers::{Installer, MANAGEMENT},
    real,
    tools::{self, Tools},
};

pub struct Settings {
    /// The kind of guests. Real ones need this process to be in a new network namespace. With
    /// `None`, the cluster is for an external Proxmox, and can be stopped and started again.
    pub guests: Option<Guests>,
    /// The repository's root.
    pub checkout: PathBuf,
    /// A release's components file, to install in place of the checkout's.
    pub components: Option<PathBuf>,
    /// The lab's own folder, for its state and logs. It must be absolute.
    pub folder: PathBuf,
    /// The folder that has `capve` and `capve-lab`.
    pub binaries: PathBuf,
}

/// The components that a management cluster starts with. Only `All` includes a garbage collector.
#[derive(Clone, Copy, PartialEq)]
pub enum Installed {
    All,
    /// CAPVE, and Cluster API's kinds with none of its controllers or webhooks.
    Kinds,
    Capve,
    Nothing,
}

/// A running management cluster. Dropping it stops its processes.
pub struct Management {
    pub shell: Shell,
    pub folder: PathBuf,
    components: PathBuf,
    /// The managers of the providers but CAPVE, with that of Cluster API first.
    controllers: Vec<Process>,
    pub(crate) server: ApiServer,
    pub(crate) host: Arc<Host>,
}

impl Management {
    /// Whether `folder` is that of a cluster that can be started again.
    pub fn has_state(folder: &Path) -> bool {
        PersistentState::of(folder).is_complete()
    }

    /// Starts everything but CAPVE's manager.
    pub async fn start(settings: &Settings) -> Result<Self> {
        Self::start_with(settings, Installed::All).await
    }

    pub async fn start_with(settings: &Settings, installed: Installed) -> Result<Self> {
        let (tools, folder) =
            (tokio::task::spawn_blocking(Tools::ensure).await??, settings.folder.clone());
        // It will hold keys to the management cluster, and the credentials for Proxmox.
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
        let bin = link_programs(settings, &tools)?;
        if settings.guests == Some(Guests::Real) {
            real::isolate()?;
        }

        let persistent =
            settings.guests.map_or(PersistentState::of(&folder), |_| PersistentState::default());
        let host = Arc::new(Host::start(tools, &folder, persistent).await?);
        let (ca, account_key) = host
            .persistent
            .keep("keys", || Ok((Pair::authority(MANAGEMENT)?, pki::new_key()?.serialize_pem())))?;
        let port = host.persistent.port("api-server", &host.processes)?;
        let server = host
            .api_server(MANAGEMENT, SocketAddrV4::new(Ipv4Addr::LOCALHOST, port), &ca, &account_key)
            .await?;
        let shell = Shell {
            bin,
            home: folder.clone(),
            guests: settings.guests,
            variables: Default::default(),
        }
        .with([
            ("KUBECONFIG", server.kubeconfig.display().to_string()),
            ("XDG_CONFIG_HOME", folder.join("config").display().to_string()),
            ("CLUSTERCTL_DISABLE_VERSIONCHECK", "true".to_owned()),
            ("KUBERNETES_VERSION", tools::kubernetes_version().to_owned()),
        ]);

        let components = match &settings.components {
            Some(components) => components.clone(),
            None => {
                write_repository(&settings.checkout, &folder.join("repository"), PLACEHOLDER_IMAGE)?
            }
        };
        let installer = Installer { host: &host, shell: &shell, name: MANAGEMENT };
        let result = match installed {
            Installed::All => installer.install(&components).await,
            Installed::Kinds | Installed::Capve => {
                installer.install_bare(&components).await.map(|()| Vec::new())
            }
            Installed::Nothing => Ok(Vec::new()),
        };
        let controllers = result.with_context(|| {
            format!("cannot install the providers; see {}/logs", folder.display())
        })?;
        if installed == Installed::Kinds {
            installer.add_cluster_api_kinds().await?;
        }
        host.persistent.set_complete()?;
        Ok(Self { shell, folder, components, controllers, server, host })
    }

    pub async fn add_cluster_api_kinds(&self) -> Result<()> {
        Installer { host: &self.host, shell: &self.shell, name: MANAGEMENT }
            .add_cluster_api_kinds()
            .await
    }

    /// Kills the API server, and starts it again.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.server.restart(&self.host).await
    }

    /// Kills Cluster API's own manager, and starts it again.
    pub fn restart_cluster_api(&self) -> Result<()> {
        let manager = self.controllers.first().context("Cluster API is not installed")?;
        self.host.processes.restart("cluster-api", manager)
    }

    /// Runs `capve manager` as it was installed, with `flags` added, and with its output in the log `name`.
    pub async fn start_manager(&self, name: &str, flags: &[&str]) -> Result<Process> {
        start_capve(
            &Installer { host: &self.host, shell: &self.shell, name: MANAGEMENT },
            name,
            flags,
        )
        .await
    }

    /// Makes a management cluster of a modelled workload cluster, whose Pods run nowhere: installs
    /// the providers through `kubeconfig`, and runs their managers here.
    pub async fn equip(&self, name: &str, kubeconfig: &str) -> Result<(Shell, Vec<Process>)> {
        let config_home = self.folder.join(name).join("config").display().to_string();
        let shell = self
            .shell
            .clone()
            .with([("KUBECONFIG", kubeconfig), ("XDG_CONFIG_HOME", &config_home)]);
        let installer = Installer { host: &self.host, shell: &shell, name };
        let mut processes = installer.install(&self.components).await?;
        processes.push(start_capve(&installer, "capve", &[]).await?);
        Ok((shell, processes))
    }
}

async fn start_capve(installer: &Installer<'_>, log: &str, flags: &[&str]) -> Result<Process> {
    let flags: Vec<_> = flags.iter().map(|flag| flag.to_string()).collect();
    installer.start_manager(log, &installer.shell.bin.join("capve"), "capve-system", &flags).await
}

/// Fills the folder that goes on `PATH`, and returns it.
fn link_programs(settings: &Settings, tools: &Tools) -> Result<PathBuf> {
    let (bin, in_namespace) = (settings.folder.join("bin"), settings.guests == Some(Guests::Real));
    if bin.exists() {
        fs::remove_dir_all(&bin)?;
    }
    fs::create_dir(&bin)?;
    let ours = ["capve", "capve-lab"].map(|name| settings.binaries.join(name));
    for program in ["kubectl", "clusterctl"].map(|name| tools.path(name)).into_iter().chain(ours) {
        ensure!(program.exists(), "{} is missing; build it with `make build`", program.display());
        let link = bin.join(program.file_name().unwrap_or_default());
        match in_namespace {
            true => write_namespace_wrapper(&link, &program)?,
            false => symlink(&program, link)?,
        }
    }
    if in_namespace {
        write_namespace_wrapper(&bin.join("in-lab"), Path::new("env"))?;
    }
    Ok(bin)
}

/// Writes a script that runs `program` in this process's network namespace, where the lab's ports are.
fn write_namespace_wrapper(path: &Path, program: &Path) -> Result<()> {
    let (pid, program) = (std::process::id(), crate::shell::quote(&program.to_string_lossy()));
    fs::write(
        path,
        format!("#!/bin/sh\nexec nsenter --net=/proc/{pid}/ns/net {program} \"$@\"\n"),
    )?;
    Ok(fs::set_permissions(path, PermissionsExt::from_mode(0o755))?)
}
