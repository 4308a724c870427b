//! Privileges that a request lacks or that a setting takes, and the commands that grant them.

use std::fmt;

use crate::PropertyString;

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

    /// What Proxmox 9.2 asks of whoever gives a VM this setting, besides the rights on the VM,
    /// its storages and its bridges.
    pub fn for_setting(key: &str, value: &str) -> Option<Self> {
        let setting = PropertyString::parse(value, "default");
        let mapping = |path: String| Some(Self::new("Mapping.Use", format!("/mapping/{path}")));
        let named = |name| setting.get(name).or(setting.get("default"));
        match key.trim_end_matches(|c: char| c.is_ascii_digit()) {
            "startup" => Some(Self::new("Sys.Modify", "/")),
            "rng" if named("source") == Some("/dev/hwrng") => mapping("hwrng".to_owned()),
            "cpu" => mapping(format!("cpu/{}", named("cputype")?.strip_prefix("custom-")?)),
            "virtiofs" => mapping(format!("dir/{}", named("dirid")?)),
            "usb" => mapping(format!("usb/{}", setting.get("mapping")?)),
            "hostpci" => mapping(format!("pci/{}", setting.get("mapping")?)),
            "ide" | "sata" | "scsi" if named("file") == Some("cdrom") => {
                Some(Self::new("Sys.Console", "/"))
            }
            _ => None,
        }
    }

    /// A command for a node's root shell that gives it to `caller`, a user or a token of theirs.
    pub fn grant_command(&self, caller: &str) -> String {
        let user = caller.split('!').next().unwrap_or(caller);
        // A grant on one VM or node would replace all that the user has there from above.
        let parent =
            ["/vms", "/nodes"].into_iter().find(|it| self.path.starts_with(&format!("{it}/")));
        let (path, name) = (parent.unwrap_or(&self.path), &self.name);
        let alone = if path == "/" { " --propagate 0" } else { "" };
        format!(
            "pveum role add capve-{name} --privs {name}; pveum acl modify {path} --users {user} --roles capve-{name}{alone}"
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
        Some(denial.privilege()?.grant_command("capve@pve!manager").split_once("; ")?.1.to_owned())
    }

    #[test]
    fn a_grant_takes_no_inherited_right_away_and_reaches_no_further_than_it_must() {
        for (detail, path, rest) in [
            ("/vms/120, VM.Clone|VM.Allocate", "/vms", "VM.Clone"),
            ("/, Sys.Modify for modifying tag 'a'", "/", "Sys.Modify --propagate 0"),
            ("/mapping/hwrng, Mapping.Use", "/mapping/hwrng", "Mapping.Use"),
        ] {
            let expected =
                format!("pveum acl modify {path} --users capve@pve --roles capve-{rest}");
            assert_eq!(command(detail), Some(expected));
        }
    }

    #[test]
    fn no_reply_puts_a_command_of_its_own_in_the_advice() {
        for detail in ["/a;reboot, VM.Audit", "/a, `reboot`", "pool 'a' does not exist"] {
            assert_eq!(command(detail), None);
        }
    }
}
