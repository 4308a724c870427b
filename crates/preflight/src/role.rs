//! The least privileges that CAPVE works with, and the commands that grant them.

use std::fmt::{self, Display};

use capve_proxmox::{InvalidValue, StorageId, role_name};
use capve_vm::Disk;
use serde::Serialize;

/// Privileges were renamed between these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Release {
    #[strum(to_string = "8.4")]
    V8,
    #[strum(to_string = "9")]
    V9,
}

pub(crate) const VM: [&str; 10] = [
    "VM.Allocate",
    "VM.Audit",
    "VM.PowerMgmt",
    "VM.Config.CDROM",
    "VM.Config.CPU",
    "VM.Config.Disk",
    "VM.Config.HWType",
    "VM.Config.Memory",
    "VM.Config.Network",
    "VM.Config.Options",
];
/// What it takes to remove Proxmox's own cloud-init drive: a template's, or one for snippets.
pub(crate) const CLOUD_INIT: &str = "VM.Config.Cloudinit";
/// The privilege to clone. Without it, every disk is a copy of an image.
pub(crate) const CLONE: &str = "VM.Clone";
/// The privilege to migrate, which a drain, a rebalance and a prepared image need.
pub(crate) const MIGRATE: &str = "VM.Migrate";
pub(crate) const NODE: [&str; 2] = ["Sys.Audit", "Sys.AccessNetwork"];
pub(crate) const QUORUM: [&str; 1] = ["Sys.Audit"];
/// Proxmox has no lesser privilege for a change to HA. On `/` alone, it opens no node's shell.
pub(crate) const HA: &str = "Sys.Console";
const DISKS: [&str; 2] = ["Datastore.Audit", "Datastore.AllocateSpace"];
const FILES: [&str; 3] = ["Datastore.Audit", "Datastore.AllocateTemplate", "Datastore.Allocate"];
const SNIPPETS: [&str; 2] = ["Datastore.Audit", "Datastore.Allocate"];
/// The SDN zone of ordinary bridges.
const LOCAL_ZONE: &str = "localnetwork";

impl Release {
    /// What it takes to ask a guest for its addresses.
    pub(crate) fn agent_audit(self) -> &'static str {
        if self == Self::V8 { "VM.Monitor" } else { "VM.GuestAgent.Audit" }
    }

    fn agent_file_read(self) -> &'static str {
        if self == Self::V8 { "VM.Monitor" } else { "VM.GuestAgent.FileRead" }
    }
}

/// The fix for a missing right. The user's other flags must stay, or their rights would go.
pub(crate) fn paste_with(flag: &str) -> String {
    format!("add `{flag}` to your `capve role` command, and paste what it prints")
}

/// A name that is safe in a shell command and in a path of an access control list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Word(String);

impl std::str::FromStr for Word {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@/".contains(c);
        if text.is_empty() || text.starts_with('-') || !text.chars().all(is_plain) {
            return Err(InvalidValue::new(text, "made of letters, digits and -_.@/"));
        }
        Ok(Self(text.to_owned()))
    }
}

impl std::ops::Deref for Word {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// The choices behind a set-up.
#[derive(Clone, Debug)]
pub struct Setup {
    pub release: Release,
    /// `name@realm`.
    pub user: Word,
    pub disk_storages: Vec<StorageId>,
    /// The storage for images and seeds.
    pub file_storage: StorageId,
    /// The directory to make that storage in, or `None` if the storage exists.
    pub directory: Option<Directory>,
    pub snippet_storages: SnippetStorages,
    /// Each a bridge, or `zone/vnet`.
    pub bridges: Vec<Word>,
    /// PCI resource mappings that VMs may use.
    pub pci_mappings: Vec<Word>,
    /// Custom CPU models that VMs may use.
    pub cpu_models: Vec<Word>,
    /// A resource pool to make. The token can then change only the VMs in it.
    pub pool: Option<Word>,
    /// Further pools, whose templates a token for `pool` may clone.
    pub template_pools: Vec<Word>,
    /// Whether a token for `pool` may read every VM.
    pub sees_all_vms: bool,
    /// Whether guests are asked for the addresses that they got by DHCP.
    pub guest_addresses: bool,
    /// Whether cloud-init's result is read from guests.
    pub bootstrap_results: bool,
    /// Whether VMs may be enrolled in HA.
    pub high_availability: bool,
}

/// Where snippets may go.
#[derive(Clone, Debug)]
pub enum SnippetStorages {
    /// Snippets go to these storages, which are made unless they exist. With none, there are no
    /// snippets.
    Named(Vec<StorageId>),
    /// Snippets may go to any storage, and the manager makes it.
    Any,
}

/// A directory storage that is to be made.
#[derive(Clone, Debug)]
pub struct Directory {
    pub path: Word,
    /// Whether every node has the same file system mounted there.
    pub shared: bool,
}

/// A role, and where it is given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Role {
    pub name: String,
    pub purpose: &'static str,
    pub privileges: Vec<&'static str>,
    pub paths: Vec<String>,
    pub propagate: bool,
}

impl Setup {
    pub fn token_id(&self) -> String {
        format!("{}!{}", &*self.user, capve_proxmox::TOKEN_NAME)
    }

    pub fn roles(&self) -> Vec<Role> {
        let mut vm = VM.to_vec();
        if self.guest_addresses {
            vm.push(self.release.agent_audit());
        }
        if self.bootstrap_results {
            vm.push(self.release.agent_file_read());
        }
        vm.dedup();
        let storage = |id: &StorageId| format!("/storage/{id}");
        let snippet_paths = match &self.snippet_storages {
            SnippetStorages::Named(ids) => ids.iter().map(storage).collect(),
            SnippetStorages::Any => vec!["/storage".to_owned()],
        };
        vm.extend([CLONE, CLOUD_INIT, MIGRATE]);
        let bridge = |name: &Word| match name.contains('/') {
            true => format!("/sdn/zones/{}", &**name),
            false => format!("/sdn/zones/{LOCAL_ZONE}/{}", &**name),
        };
        let role = |name, purpose, privileges: &[_], paths| Role {
            name: role_name(&self.user, name),
            purpose,
            privileges: privileges.to_vec(),
            paths,
            propagate: !["quorum", "ha"].contains(&name),
        };
        let disks = self.disk_storages.iter().map(storage).collect();
        let pool_path = |pool: &Word| format!("/pool/{}", &**pool);
        let own_vms = self.pool.as_ref().map_or("/vms".to_owned(), pool_path);
        let mut roles = vec![
            role("vms", "Create, start, migrate and destroy VMs", &vm, vec![own_vms]),
            role("nodes", "See capacity, and download images", &NODE, vec!["/nodes".into()]),
            role("quorum", "See whether the cluster has quorum", &QUORUM, vec!["/".into()]),
            role("disks", "Make VM disks", &DISKS, disks),
            role(
                "files",
                "Add and delete images and seeds",
                &FILES,
                vec![storage(&self.file_storage)],
            ),
            role("network", "Attach NICs", &["SDN.Use"], self.bridges.iter().map(bridge).collect()),
        ];
        if let Some(owner) = self.pool.as_ref().and_then(|pool| Disk::kept_owner_in(pool)) {
            let purpose = "Attach kept disks, which are named for this VMID. Give it to no VM";
            roles.push(role("kept", purpose, &["VM.Config.Disk"], vec![format!("/vms/{owner}")]));
        }
        if !self.template_pools.is_empty() {
            let paths = self.template_pools.iter().map(pool_path).collect();
            roles.push(role("templates", "Clone shared templates", &["VM.Audit", CLONE], paths));
        }
        if self.sees_all_vms {
            roles.push(role("audit", "See every VM", &["VM.Audit"], vec!["/vms".into()]));
        }
        if !snippet_paths.is_empty() {
            roles.push(role("snippets", "Find and delete snippets", &SNIPPETS, snippet_paths));
        }
        if !self.pci_mappings.is_empty() {
            let paths = self.pci_mappings.iter().map(|name| format!("/mapping/pci/{}", &**name));
            roles.push(role(
                "devices",
                "Pass PCI devices through",
                &["Mapping.Use"],
                paths.collect(),
            ));
        }
        if !self.cpu_models.is_empty() {
            let path = |name: &Word| format!("/mapping/cpu/{}", name.trim_start_matches("custom-"));
            let paths = self.cpu_models.iter().map(path).collect();
            roles.push(role("cpus", "Use custom CPU models", &["Mapping.Use"], paths));
        }
        if self.high_availability {
            roles.push(role("ha", "Enrol VMs in HA", &[HA], vec!["/".into()]));
        }
        roles
    }
}

/// The commands, for a shell on a Proxmox node.
impl Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = &*self.user;
        let storage = &self.file_storage;
        writeln!(f, "# Paste this into a root shell on one node of Proxmox VE {}.", self.release)?;
        if let Some(Directory { path, shared }) = &self.directory {
            // Without is_mountpoint, files would go to the root file system while the share is away.
            let shared = if *shared { " --shared 1 --is_mountpoint yes" } else { "" };
            writeln!(
                f,
                "\n# Images and seeds get a storage of their own: the right to delete a seed"
            )?;
            writeln!(f, "# would, on a storage such as local, open every backup.")?;
            writeln!(f, "pvesm add dir {storage} --path {} --content import,iso{shared}", &**path)?;
        }
        if let SnippetStorages::Named(ids) = &self.snippet_storages {
            for id in ids {
                writeln!(f, "\n# For snippets. If it exists already, this changes nothing.")?;
                writeln!(f, "pvesm add dir {id} --path /var/lib/vz/{id} --content snippets")?;
            }
        }
        writeln!(f, "\npveum user add {user}")?;
        if let Some(pool) = &self.pool {
            writeln!(f, "pveum pool add {}", &**pool)?;
            writeln!(f, "\n# An earlier set-up may have given the user every VM.")?;
            let role = role_name(user, "vms");
            writeln!(f, "pveum acl delete /vms --users {user} --roles {role} 2>/dev/null")?;
        }
        for Role { name, purpose, privileges, paths, propagate } in self.roles() {
            writeln!(f, "\n# {purpose}.")?;
            // Pasted again with other choices, this replaces the privileges.
            writeln!(f, "pveum role add {name} 2>/dev/null")?;
            writeln!(f, "pveum role modify {name} --privs {}", privileges.join(","))?;
            let propagate = if propagate { "" } else { " --propagate 0" };
            for path in paths {
                writeln!(f, "pveum acl modify {path} --users {user} --roles {name}{propagate}")?;
            }
        }
        writeln!(
            f,
            "\n# PROXMOX_TOKENID is {}, and PROXMOX_SECRET the value here.",
            self.token_id()
        )?;
        writeln!(f, "pveum user token add {user} {} --privsep 0", capve_proxmox::TOKEN_NAME)?;
        writeln!(
            f,
            "\n# A node with a certificate from ACME or another CA prints none. Give that CA, unless it is a public one."
        )?;
        writeln!(
            f,
            "test -e /etc/pve/local/pveproxy-ssl.pem || echo PROXMOX_CA_BASE64=$(base64 -w0 /etc/pve/pve-root-ca.pem)"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_add_a_command_or_an_option() {
        for text in ["", "a b", "a;b", "$(a)", "a\nb", "--privs", "a!b", "'"] {
            assert!(text.parse::<Word>().is_err(), "{text}");
        }
    }
}
