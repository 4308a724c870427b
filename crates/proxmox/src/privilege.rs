//! Privileges that a request lacks or that a setting takes, and the commands that grant them.

use std::fmt;

use crate::{PropertyString, Version};

/// The name of the token that `capve role` makes.
pub const TOKEN_NAME: &str = "manager";

/// The name of the role for `purpose` that `capve role` gives `user`. Each user has roles of its
/// own, so that a second set-up leaves the first as it is.
pub fn role_name(user: &str, purpose: &str) -> String {
    // Proxmox keeps the names that start with "PVE" to itself.
    match user {
        "capve@pve" => format!("capve-{purpose}"),
        user => format!("capve-{}-{purpose}", user.replace('@', "-")),
    }
}

/// A privilege on a path of Proxmox's access control lists.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Privilege {
    pub name: String,
    pub path: String,
}

/// Why Proxmox answered 403.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    pub message: String,
    /// The user or token that was refused. Empty if Proxmox was not asked.
    pub caller: String,
}

impl Privilege {
    pub fn new(name: &str, path: impl Into<String>) -> Self {
        Self { name: name.to_owned(), path: path.into() }
    }

    /// What Proxmox asks of whoever gives a VM this setting, besides the rights on the VM,
    /// its storages and its bridges.
    pub fn for_setting(key: &str, value: &str, version: &Version) -> Option<Self> {
        let setting = PropertyString::parse(value, "default");
        let mapping = |path: String| Some(Self::new("Mapping.Use", format!("/mapping/{path}")));
        let named = |name| setting.get(name).or(setting.get("default"));
        match key.trim_end_matches(|c: char| c.is_ascii_digit()) {
            "startup" => Some(Self::new("Sys.Modify", "/")),
            "rng" if named("source") == Some("/dev/hwrng") => mapping("hwrng".to_owned()),
            "cpu" if version.release >= (9, 2) => {
                mapping(format!("cpu/{}", named("cputype")?.strip_prefix("custom-")?))
            }
            "virtiofs" => mapping(format!("dir/{}", named("dirid")?)),
            "usb" => mapping(format!("usb/{}", setting.get("mapping")?)),
            "hostpci" => mapping(format!("pci/{}", setting.get("mapping")?)),
            "ide" | "sata" | "scsi" if named("file") == Some("cdrom") => {
                Some(Self::new("Sys.Console", "/"))
            }
            _ => None,
        }
    }

    /// How to give it to `caller`, a user or a token, with a command for a node's root shell.
    pub fn how_to_grant(&self, caller: &str) -> String {
        // A new entry replaces what a user has on that path from above or through a group, and does
        // not reach a token with privilege separation. The set-up of `capve role` has none of these.
        let Some((user, TOKEN_NAME)) = caller.split_once('!') else {
            return format!(
                "run `pveum role modify ROLE --append 1 --privs {}` on a node, with a ROLE that {caller} has on {}",
                self.name, self.path
            );
        };
        let name = &self.name;
        // A grant on /vms would let a token that is kept to a pool out of it.
        if let Some(vmid) = self.path.strip_prefix("/vms/") {
            return format!(
                "run `pveum role modify {} --append 1 --privs {name}` on a node, or if the token is for a pool, see that VM {vmid} is in it",
                role_name(user, "vms")
            );
        }
        // A grant on one node would replace all that the user has there from above.
        let path = if self.path.starts_with("/nodes/") { "/nodes" } else { &self.path };
        let alone = if path == "/" { " --propagate 0" } else { "" };
        format!(
            "run `pveum role add capve-{name} --privs {name}; pveum acl modify {path} --users {user} --roles capve-{name}{alone}` on a node"
        )
    }
}

impl fmt::Display for Privilege {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.path)
    }
}

impl Denial {
    /// The one that the message names; of several that would each do, the first. It is meant for
    /// a command, so it has nothing that a shell would interpret.
    pub fn privilege(&self) -> Option<Privilege> {
        let (path, rest) = self.message.split_once('(')?.1.split_once(", ")?;
        let name = rest.split(['|', ')', ' ']).next()?;
        let is_plain =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
        (path.starts_with('/') && is_plain(path) && is_plain(name))
            .then(|| Privilege::new(name, path))
    }
}

impl From<String> for Denial {
    fn from(message: String) -> Self {
        Self { message, caller: String::new() }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(detail: &str) -> Option<String> {
        let denial = Denial::from(format!("Permission check failed ({detail})"));
        Some(
            denial
                .privilege()?
                .how_to_grant("capve@pve!manager")
                .split([';', '`'])
                .nth(2)?
                .trim()
                .to_owned(),
        )
    }

    #[test]
    fn a_grant_takes_no_inherited_right_away_and_reaches_no_further_than_it_must() {
        for (detail, path, rest) in [
            ("/nodes/pve1, Sys.Audit|Sys.Modify", "/nodes", "Sys.Audit"),
            ("/, Sys.Modify for modifying tag 'a'", "/", "Sys.Modify --propagate 0"),
            ("/mapping/hwrng, Mapping.Use", "/mapping/hwrng", "Mapping.Use"),
        ] {
            let expected =
                format!("pveum acl modify {path} --users capve@pve --roles capve-{rest}");
            assert_eq!(command(detail), Some(expected));
        }
    }

    #[test]
    fn a_right_on_a_vm_goes_into_the_role_and_so_stays_within_a_pool() {
        let advice = Privilege::new("VM.Clone", "/vms/120").how_to_grant("red@pve!manager");
        assert!(
            advice.contains("modify capve-red-pve-vms --append 1 --privs VM.Clone"),
            "{advice}"
        );
        assert!(!advice.contains("acl modify"), "{advice}");
    }

    #[test]
    fn a_set_up_that_was_made_by_hand_gets_no_entry_that_could_replace_another() {
        for caller in ["terraform@pve!provider", "alice@pam"] {
            let advice = Privilege::new("VM.Clone", "/vms/120").how_to_grant(caller);
            assert!(advice.contains("role modify ROLE --append 1 --privs VM.Clone"), "{advice}");
            assert!(!advice.contains("acl modify"), "{advice}");
        }
    }

    #[test]
    fn no_reply_puts_a_command_of_its_own_in_the_advice() {
        for detail in ["/a;reboot, VM.Audit", "/a, `reboot`", "pool 'a' does not exist"] {
            assert_eq!(command(detail), None);
        }
    }
}
