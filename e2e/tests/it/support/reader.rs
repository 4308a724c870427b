//! Someone who pastes the manual's commands into a shell, with the lab's variables for the examples'.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use anyhow::{Context, Result, ensure};
use capve_e2e::Shell;
use tokio::process::Command;

use super::labs;

/// The differences from a real shell. Nothing is downloaded, and a control plane gets external etcd.
const PRELUDE: &str = r#"
set -euo pipefail
curl() { :; }
clusterctl() {
  if [ "$1" = generate ]; then command clusterctl "$@" | capve-lab adapt; else command clusterctl "$@"; fi
}
. ./lab.env
"#;

pub struct Reader {
    pub folder: PathBuf,
}

impl Reader {
    pub fn new(name: &str, shell: &Shell) -> Result<Self> {
        let reader = Self { folder: labs::folder(name) };
        for folder in [".lab", ".ssh", "dist"] {
            fs::create_dir(reader.folder.join(folder))?;
        }
        fs::write(reader.folder.join(".ssh/id_ed25519.pub"), "ssh-ed25519 AAAAC3 me@laptop\n")?;
        let config = format!("{}/cluster-api/clusterctl.yaml", shell.variables["XDG_CONFIG_HOME"]);
        symlink(config, reader.folder.join("dist/clusterctl.yaml"))?;
        reader.switch_to(shell)?;
        Ok(reader)
    }

    /// Makes the later commands use the management cluster and the variables of `shell`.
    pub fn switch_to(&self, shell: &Shell) -> Result<()> {
        fs::write(self.folder.join(".lab/shell.json"), serde_json::to_vec(shell)?)?;
        Ok(fs::write(self.folder.join("lab.env"), shell.script())?)
    }

    /// Runs the `sh` blocks of `docs/<page>.md` from `heading` to the next, or with no heading all of
    /// them. Returns what they printed.
    pub async fn follow(&self, page: &str, heading: &str) -> Result<String> {
        let text = fs::read_to_string(labs::checkout().join(format!("docs/{page}.md")))?;
        let mut sections = text.split("\n## ");
        let section = match heading {
            "" => &text,
            _ => sections.find(|it| it.starts_with(heading)).context("there is no such heading")?,
        };
        let mut script = PRELUDE.to_owned();
        for block in section.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()) {
            for line in block.lines() {
                script += line;
                // No address in an example may be dialled.
                script += if line.starts_with("export ") { "; . ./lab.env\n" } else { "\n" };
            }
        }
        ensure!(script != PRELUDE, "{page} has no commands under {heading:?}");
        let mut bash = Command::new("bash");
        bash.args(["-c", &script]).current_dir(&self.folder).kill_on_drop(true);
        bash.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", &self.folder);
        let output = bash.output().await?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        println!("{page} {heading}:\n{printed}");
        ensure!(output.status.success(), "{page} {heading}: {printed}");
        Ok(printed)
    }
}
