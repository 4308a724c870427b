//! Runs kubectl and clusterctl as a person who has sourced the lab's `env` file would.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::{Output, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{Guests, modelled, real, tools::GO_RUNTIME};

/// The whole environment of the lab's commands, so the user's own `PROXMOX_*` cannot leak in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Shell {
    pub bin: PathBuf,
    pub home: PathBuf,
    /// The lab's kind of guests, or `None` with an external Proxmox.
    pub guests: Option<Guests>,
    pub variables: BTreeMap<String, String>,
}

impl Shell {
    pub fn with<K: ToString, V: ToString>(
        mut self,
        variables: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        self.variables.extend(
            variables.into_iter().map(|(name, value)| (name.to_string(), value.to_string())),
        );
        self
    }

    /// Runs a command line whose words are separated by spaces, and returns what it printed.
    pub async fn run(&self, line: &str) -> Result<String> {
        self.pipe(line, "").await
    }

    /// Like `run`, with `input` on standard input.
    pub async fn pipe(&self, line: &str, input: &str) -> Result<String> {
        self.pipe_with_warnings(line, input).await.map(|(output, _)| output)
    }

    /// Like `pipe`, but returns both standard output and standard error.
    pub async fn pipe_with_warnings(&self, line: &str, input: &str) -> Result<(String, String)> {
        let output = self.output(line, input).await?;
        let errors = String::from_utf8_lossy(&output.stderr).into_owned();
        let printed = String::from_utf8(output.stdout)?;
        ensure!(output.status.success(), "`{line}` failed: {errors}{printed}");
        Ok((printed, errors))
    }

    /// Runs a command line, and returns its exit status and output, even if it failed.
    pub async fn output(&self, line: &str, input: &str) -> Result<Output> {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.bin.join(words.next().unwrap_or_default()));
        command
            .args(words)
            .env_clear()
            .envs(GO_RUNTIME)
            .envs(&self.variables)
            .env("HOME", &self.home)
            .kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run `{line}`"))?;
        let stdin = child.stdin.take();
        // A command that fails early stops reading; its own message says more than the broken pipe.
        let feed = async move { stdin?.write_all(input.as_bytes()).await.ok() };
        Ok(tokio::join!(feed, child.wait_with_output()).1?)
    }

    pub async fn apply(&self, objects: &[Value]) -> Result<String> {
        self.pipe("kubectl apply -f -", &documents(objects)).await
    }

    /// `kubectl get`, as JSON.
    pub async fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&format!("kubectl get {what} -o json")).await?)?)
    }

    /// The `items` of `kubectl get`.
    pub async fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(what).await?["items"].take())?)
    }

    /// A generated cluster, with the changes that the lab's guests need.
    pub fn adapt(&self, manifest: &str) -> Result<String> {
        match self.guests {
            Some(Guests::Modelled) => modelled::external_etcd::patch(manifest),
            Some(Guests::Real) => real::offline::patch(manifest),
            None => Ok(manifest.to_owned()),
        }
    }

    /// A shell whose kubectl reaches a workload cluster.
    pub async fn workload(&self, cluster: &str) -> Result<Self> {
        let kubeconfig = self.home.join(format!("{cluster}.kubeconfig"));
        std::fs::write(
            &kubeconfig,
            self.run(&format!("clusterctl get kubeconfig {cluster}")).await?,
        )?;
        Ok(self.clone().with([("KUBECONFIG", kubeconfig.display())]))
    }

    /// The text of the `env` file.
    pub fn script(&self) -> String {
        let exports =
            self.variables.iter().map(|(name, value)| format!("export {name}={}\n", quote(value)));
        format!(
            "export PATH={}:\"$PATH\"\n{}",
            quote(&self.bin.to_string_lossy()),
            exports.collect::<String>()
        )
    }
}

/// An object's condition of type `kind`; null if it has none.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Objects as one YAML stream.
pub fn documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}
