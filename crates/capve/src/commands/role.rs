//! `capve role`.

use std::fmt;

use anyhow::{Result, ensure};
use capve_preflight::role::{Directory, Release, Role, Setup, SnippetStorages, Word};
use capve_proxmox::StorageId;
use clap::Args;
use serde::Serialize;

use super::{Exit, output};

#[derive(Args)]
pub struct Options {
    /// The release of Proxmox VE: 8.4 or 9
    #[arg(long, value_name = "VERSION", default_value = "9", value_parser = parse_release)]
    pve: Release,
    /// The user to make
    #[arg(long, value_name = "NAME@REALM", default_value = "capve@pve")]
    user: Word,
    /// A storage for VM disks; give it again for more
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "local-lvm,local-zfs")]
    disk_storage: Vec<StorageId>,
    /// A bridge, or an SDN vnet as ZONE/VNET; give it again for more
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "vmbr0")]
    bridge: Vec<Word>,
    /// Where to make the storage for images and seeds [default: /var/lib/capve, or /var/lib/capve-POOL]
    #[arg(long, value_name = "PATH")]
    directory: Option<Word>,
    /// --directory is where every node mounts the same file system
    #[arg(long, requires = "directory")]
    shared: bool,
    /// Keep images and seeds on this existing storage; the token can then delete all that is on it
    #[arg(long, value_name = "NAME", conflicts_with_all = ["directory", "shared"])]
    file_storage: Option<StorageId>,
    /// A storage for snippets, which is made unless it exists; give it again for more
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    snippet_storage: Vec<StorageId>,
    /// Let the manager make each cluster's snippet storage; the token can then change or empty any storage
    #[arg(long, conflicts_with = "snippet_storage")]
    any_snippet_storage: bool,
    /// A PCI resource mapping that VMs may use; give it again for more
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pci_mapping: Vec<Word>,
    /// A custom CPU model that VMs may use; give it again for more
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    cpu_model: Vec<Word>,
    /// Make this resource pool, and let the token change only the VMs in it
    #[arg(long, value_name = "NAME")]
    pool: Option<Word>,
    /// Another pool, whose templates and VMs the token may copy; give it again for more
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "pool")]
    template_pool: Vec<Word>,
    /// Let the token read VMs outside its pool, which a drain needs to call a node safe to reboot
    #[arg(long, requires = "pool")]
    see_all_vms: bool,
    /// Do without asking guests for their addresses; every machine then needs a static one, and no image can be prepared
    #[arg(long)]
    static_addresses: bool,
    /// Report a failed bootstrap at once; the token can then read every file of every guest
    #[arg(long)]
    bootstrap_results: bool,
    /// Let machines enrol in HA; the token can then change any HA resource, group or rule
    #[arg(long)]
    ha: bool,
    #[command(flatten)]
    output: output::Options,
}

fn parse_release(text: &str) -> Result<Release, &'static str> {
    match text.trim().split('.').collect::<Vec<_>>()[..] {
        ["8"] | ["8", "4", ..] => Ok(Release::V8),
        ["9", ..] => Ok(Release::V9),
        _ => Err("CAPVE needs Proxmox VE 8.4 or 9; `pveversion` tells which this is"),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    token_id: String,
    roles: Vec<Role>,
    script: String,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.script.fmt(f)
    }
}

pub fn run(options: Options) -> Result<Exit> {
    let is_user = matches!(options.user.split('@').collect::<Vec<_>>()[..], [name, realm] if !name.is_empty() && !realm.is_empty());
    ensure!(
        is_user && !options.user.contains('/'),
        "--user must be of the form name@realm, such as capve@pve"
    );
    ensure!(
        &*options.user != "root@pam",
        "a token of root@pam would have every privilege; name another --user"
    );
    // Seeds hold the keys of clusters, so each pool's are on a storage of its own.
    let storage = match &options.pool {
        Some(pool) => format!("capve-{}", pool.replace('/', "-")),
        None => "capve".to_owned(),
    };
    ensure!(!storage.contains('@'), "--pool must be made of letters, digits and -_.");
    let path = options.directory.map_or_else(|| format!("/var/lib/{storage}").parse(), Ok)?;
    ensure!(path.starts_with('/'), "--directory must be an absolute path");
    let directory = Directory { path, shared: options.shared };
    let setup = Setup {
        release: options.pve,
        user: options.user,
        disk_storages: options.disk_storage,
        directory: options.file_storage.is_none().then_some(directory),
        file_storage: options.file_storage.map_or_else(|| storage.parse(), Ok)?,
        snippet_storages: match options.any_snippet_storage {
            true => SnippetStorages::Any,
            false => SnippetStorages::Named(options.snippet_storage),
        },
        bridges: options.bridge,
        pci_mappings: options.pci_mapping,
        cpu_models: options.cpu_model,
        pool: options.pool,
        template_pools: options.template_pool,
        sees_all_vms: options.see_all_vms,
        guest_addresses: !options.static_addresses,
        bootstrap_results: options.bootstrap_results,
        high_availability: options.ha,
    };
    let report =
        Report { token_id: setup.token_id(), roles: setup.roles(), script: setup.to_string() };
    options.output.print(&report).map(|()| Exit::Well)
}
