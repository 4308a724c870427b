//! The operator's commands, run as a person runs them, against a simulator over real HTTPS.

mod check;
mod convert;
mod identity;
mod input;
mod plan;
mod prepared;
mod role;
mod topology;
mod values;
mod variables;
mod vms;

use std::{collections::BTreeMap, process::Stdio, sync::Arc};

use capve_e2e::{proxmox::Proxmox, tools::Tools};
use capve_simulator::{Profile, Server, SilentGuests};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::support::labs;

type Variables = BTreeMap<&'static str, String>;

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    code: i32,
    out: String,
    errors: String,
}

impl Ran {
    fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// Checks the exit code, and that each of `parts` was printed.
    #[track_caller]
    fn expect(self, code: i32, parts: &[&str]) -> Self {
        let printed = format!("{}{}", self.out, self.errors);
        assert_eq!(self.code, code, "{printed}");
        parts.iter().for_each(|part| crate::support::assert_contains(&printed, part));
        self
    }
}

/// Runs `capve` or `clusterctl`, with no variables but these.
async fn run(line: &str, variables: &Variables, input: &[u8]) -> Ran {
    let (program, arguments) = line.split_once(' ').unwrap();
    let program = match program {
        "capve" => labs::binaries().join(program),
        _ => Tools::ensure().unwrap().path(program),
    };
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).env_clear().envs(variables);
    command.env("HOME", labs::folder("commands")).env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command that fails early does not read it.
    let _ = child.stdin.take().unwrap().write_all(input).await;
    let output = child.wait_with_output().await.unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code().unwrap(), out, errors }
}

/// What `capve role` prints with `flags`.
async fn script(flags: &str) -> String {
    run(&format!("capve role {flags}"), &Variables::new(), b"").await.expect(0, &[]).out
}

/// Someone with a Proxmox, and a shell that has the template's variables for it.
struct Operator {
    proxmox: Proxmox,
    variables: Variables,
    server: Server,
}

impl Operator {
    /// Has pasted `script` into a node's shell.
    async fn new(profile: Profile, script: &str) -> Self {
        Self::of(Proxmox::set_up(profile, Arc::new(SilentGuests), script).unwrap()).await
    }

    async fn of(proxmox: Proxmox) -> Self {
        let server = Server::start(proxmox.simulator.clone(), 0).await.unwrap();
        let mut variables = proxmox.variables(&server.url());
        variables.extend(
            [
                ("CONTROLPLANE_HOST", "192.0.2.10"),
                ("IP_RANGE", "192.0.2.20-192.0.2.250"),
                ("IP_GATEWAY", "192.0.2.1"),
                ("NAME_SERVERS", "192.0.2.53"),
            ]
            .map(|(name, value)| (name, value.to_owned())),
        );
        Self { proxmox, variables, server }
    }

    async fn stock() -> Self {
        Self::new(crate::support::three_nodes(), &script("").await).await
    }

    async fn capve(&self, arguments: &str, input: &str) -> Ran {
        run(&format!("capve {arguments}"), &self.variables, input.as_bytes()).await
    }

    /// With some variables changed. An empty value removes one.
    async fn capve_with(&self, changes: &[(&'static str, &str)], arguments: &str) -> Ran {
        let mut variables = self.variables.clone();
        variables.extend(changes.iter().map(|(name, value)| (*name, value.to_string())));
        variables.retain(|_, value| !value.is_empty());
        run(&format!("capve {arguments}"), &variables, b"").await
    }

    /// Cluster `a` with three control plane machines, of the flavour that the variables call for.
    async fn generate(&self, workers: u32) -> String {
        let file = if self.variables.contains_key("TEMPLATE_NAME") { "-template" } else { "" };
        self.generate_from(file, workers).await.expect(0, &[]).out
    }

    /// Generates cluster `a` from the template whose file name ends with `file`.
    async fn generate_from(&self, file: &str, workers: u32) -> Ran {
        let line = format!(
            "clusterctl generate cluster a --from - --target-namespace ns --kubernetes-version v1.36.3 --control-plane-machine-count 3 --worker-machine-count {workers}"
        );
        let template =
            std::fs::read(labs::checkout().join(format!("templates/cluster-template{file}.yaml")));
        run(&line, &self.variables, &template.unwrap()).await
    }

    fn assert_only_read(&self) {
        assert_eq!(crate::support::writes(&self.proxmox), [""; 0]);
    }
}

#[tokio::test]
async fn each_shell_gets_completions_for_every_command() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let ran = run(&format!("capve completion {shell}"), &Variables::new(), b"").await;
        ran.expect(0, &["role", "check", "plan", "orphans"]);
    }
}
