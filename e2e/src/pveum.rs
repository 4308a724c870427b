//! Plays the administrator who pastes `pveum` and `pvesm` commands into a node's shell.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail};
use capve_simulator::{Grant, Simulator, StorageKind, StorageProfile};

/// Applies `script` to the simulator, replacing its user's rights. Fails on an unknown command.
pub fn paste(simulator: &Simulator, script: &str) -> Result<()> {
    let (mut roles, mut grants, mut user) = (HashMap::new(), Vec::new(), None);
    for line in script.lines().filter(|line| !line.starts_with('#')) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["pvesm", "add", "dir", name, "--path", path, "--content", content, ref rest @ ..] => {
                // A shared directory behaves as the file system that is mounted there.
                let kind =
                    if rest.contains(&"--shared") { StorageKind::Nfs } else { StorageKind::Dir };
                let storage = StorageProfile::new(name, kind, content, 100);
                simulator.add_storage(StorageProfile { path: path.to_owned(), ..storage });
            }
            ["pveum", "user", "add", name] => user = Some(name),
            ["pveum", "pool", "add", name] => simulator.add_pool(name),
            ["pveum", "role", "modify", name, "--privs", list] => drop(roles.insert(name, list)),
            ["pveum", "acl", "modify", path, "--users", _, "--roles", role, ref rest @ ..] => {
                let privileges = roles.get(role).with_context(|| format!("no role {role}"))?;
                grants.push(Grant {
                    path: path.to_owned(),
                    privileges: privileges.split(',').map(String::from).collect(),
                    propagate: rest != ["--propagate", "0"],
                });
            }
            [] | ["test", "-e", _, "||", "echo", ..] | ["pveum", "role", "add", ..] => {}
            // The grants below replace all that the user had.
            ["pveum", "acl", "delete", ..] => {}
            ["pveum", "user", "token", "add", _, _, "--privsep", "0"] => {}
            _ => bail!("the lab does not know the command `{line}`"),
        }
    }
    let user = user.context("the script adds no user")?;
    simulator.grant(user, grants).map_err(|problem| anyhow!(problem))
}
