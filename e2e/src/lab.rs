//! Puts the lab together.

use std::{
    fs,
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use capve_simulator::{Backend, Profile, Release, Server};

use crate::{
    Process, Shell,
    kubernetes::{ApiServer, Host},
    modelled::ModelledGuests,
    pki::Pair,
    providers::Installer,
    proxmox::Proxmox,
    real::{self, Surroundings},
    tools::{self, Tools},
};

/// What runs in the simulated VMs.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum Guests {
    /// Models of cloud-init and kubeadm, which run no commands
    #[default]
    Modelled,
    /// Debian under QEMU; needs root
    Real,
}

pub struct Settings {
    /// For real ones, this process must be in a new network namespace.
    pub guests: Guests,
    /// The repository's root.
    pub checkout: PathBuf,
    /// The lab's own folder, for its state and logs. It must be absolute.
    pub folder: PathBuf,
    /// The folder that Cargo built `capve` and `capve-lab` into.
    pub binaries: PathBuf,
}

/// A management cluster with CAPVE installed, and a Proxmox of three nodes. Dropping it stops both.
pub struct Lab {
    pub shell: Shell,
    pub proxmox: Proxmox,
    pub folder: PathBuf,
    /// For a test that wants these guests in a Proxmox of its own.
    pub guests: Arc<dyn Backend>,
    _surroundings: Option<Surroundings>,
    _proxmox_server: Server,
    _controllers: Vec<Process>,
    server: ApiServer,
    host: Arc<Host>,
}

impl Lab {
    /// Starts everything but CAPVE's manager.
    pub async fn start(settings: &Settings) -> Result<Self> {
        let (tools, folder) =
            (tokio::task::spawn_blocking(Tools::ensure).await??, settings.folder.clone());
        let bin = folder.join("bin");
        // It will hold keys to the management cluster.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&bin)?;
        let programs = [
            tools.path("kubectl"),
            tools.path("clusterctl"),
            settings.binaries.join("capve"),
            settings.binaries.join("capve-lab"),
        ];
        for program in programs {
            ensure!(
                program.exists(),
                "{} is missing; build it with `make build`",
                program.display()
            );
            let link = bin.join(program.file_name().unwrap_or_default());
            match settings.guests {
                Guests::Modelled => symlink(&program, link)?,
                Guests::Real => write_namespace_wrapper(&link, &program)?,
            }
        }
        if settings.guests == Guests::Real {
            real::isolate()?;
            write_namespace_wrapper(&bin.join("in-lab"), Path::new("env"))?;
        }

        let host = Arc::new(Host::start(tools, &folder).await?);
        let (ca, service_account_key) =
            (Pair::authority("management")?, rcgen::KeyPair::generate()?.serialize_pem());
        let server = host
            .api_server("management", host.processes.free_port()?, &ca, &service_account_key)
            .await?;

        let (guests, surroundings): (Arc<dyn Backend>, _) = match settings.guests {
            Guests::Modelled => (Arc::new(ModelledGuests::new(&host)), None),
            Guests::Real => Surroundings::start(&host)
                .await
                .map(|around| (around.backend.clone() as _, Some(around)))?,
        };
        let proxmox = Proxmox::new(Profile::cluster(Release::V9, 3), guests.clone())?;
        if settings.guests == Guests::Real {
            proxmox.allow_file_reads()?;
        }
        let proxmox_server = Server::start(proxmox.simulator.clone(), 0).await?;
        let (ca_file, config_home) = (folder.join("proxmox-ca.crt"), folder.join("config"));
        fs::write(&ca_file, proxmox.simulator.ca_pem())?;
        let shell = Shell {
            bin,
            home: folder.clone(),
            guests: settings.guests,
            variables: Default::default(),
        }
        .with(proxmox.variables(&proxmox_server.url()))
        .with([
            ("KUBECONFIG", server.kubeconfig.display().to_string()),
            ("XDG_CONFIG_HOME", config_home.display().to_string()),
            ("CLUSTERCTL_DISABLE_VERSIONCHECK", "true".to_owned()),
            ("PROXMOX_CA_FILE", ca_file.display().to_string()),
            ("PROXMOX_ROOT_PASSWORD", proxmox.simulator.root_password()),
            ("KUBERNETES_VERSION", tools::kubernetes_version().to_owned()),
            ("CONTROLPLANE_HOST", "127.0.0.1".to_owned()),
            ("CONTROLPLANE_PORT", host.processes.free_port()?.to_string()),
        ])
        .with(surroundings.iter().flat_map(|around| around.variables.clone()));

        let installer = Installer { host: &host, server: &server, shell: &shell };
        let installed = installer
            .install(&settings.checkout, &config_home.join("cluster-api/clusterctl.yaml"))
            .await;
        let controllers = installed.with_context(|| {
            format!("cannot install the providers; see {}/logs", folder.display())
        })?;
        Ok(Self {
            shell,
            proxmox,
            folder,
            guests,
            _surroundings: surroundings,
            _proxmox_server: proxmox_server,
            _controllers: controllers,
            server,
            host,
        })
    }

    /// Kills the management cluster's API server, and starts it again.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.server.restart(&self.host).await
    }

    /// Runs `capve manager` as it was installed, with `flags` added, and with its output in the log `name`.
    pub async fn start_manager(&self, name: &str, flags: &[&str]) -> Result<Process> {
        let flags: Vec<_> = flags.iter().map(|flag| flag.to_string()).collect();
        let installer = Installer { host: &self.host, server: &self.server, shell: &self.shell };
        installer.start_manager(name, &self.shell.bin.join("capve"), "capve-system", &flags).await
    }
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
