//! Builds the programs that `e2e/tools/go.mod` pins, once, into a cache outside the checkout.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sha2::{Digest, Sha256};

const GO_MOD: &str = include_str!("../tools/go.mod");
const GO_SUM: &str = include_str!("../tools/go.sum");
const CLUSTER_API: &str = "sigs.k8s.io/cluster-api";

/// Each program's name and Go package.
const PROGRAMS: [(&str, &str); 8] = [
    ("cluster-api", "sigs.k8s.io/cluster-api/core"),
    ("bootstrap-kubeadm", "sigs.k8s.io/cluster-api/bootstrap/kubeadm"),
    ("control-plane-kubeadm", "sigs.k8s.io/cluster-api/controlplane/kubeadm"),
    ("clusterctl", "sigs.k8s.io/cluster-api/cmd/clusterctl"),
    ("etcd", "go.etcd.io/etcd/server/v3"),
    ("kubectl", "k8s.io/kubernetes/cmd/kubectl"),
    ("kube-apiserver", "k8s.io/kubernetes/cmd/kube-apiserver"),
    ("kube-controller-manager", "k8s.io/kubernetes/cmd/kube-controller-manager"),
];

/// A folder with every program, and with Cluster API's components as `<provider>.json`.
#[derive(Clone)]
pub struct Tools(PathBuf);

/// Where things that take long to make are kept.
pub fn cache_folder() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("capve"))
}

/// The pinned version of a Go module, such as `v1.36.3`.
fn version_of(module: &str) -> &'static str {
    let mut words = GO_MOD.split_whitespace().skip_while(|word| *word != "require");
    words.by_ref().find(|word| *word == module).and(words.next()).unwrap_or_default()
}

pub fn kubernetes_version() -> &'static str {
    version_of("k8s.io/kubernetes")
}

pub fn cluster_api_version() -> &'static str {
    version_of(CLUSTER_API)
}

impl Tools {
    /// Builds what is missing. Several processes may call this at once.
    pub fn ensure() -> Result<Self> {
        let pins = Sha256::digest([GO_MOD, GO_SUM].concat());
        let tools = Self(cache_folder()?.join(format!("tools-{}", hex::encode(&pins[..6]))));
        fs::create_dir_all(&tools.0)
            .with_context(|| format!("cannot create {}", tools.0.display()))?;
        let lock = fs::File::create(tools.path("lock"))?;
        lock.lock()?;
        if !tools.path("complete").exists() {
            tools.build()?;
            fs::write(tools.path("complete"), "")?;
        }
        Ok(tools)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn build(&self) -> Result<()> {
        eprintln!(
            "Building the lab's programs into {}. This happens once, and takes about 7 minutes on two cores.",
            self.0.display()
        );
        fs::write(self.path("go.mod"), GO_MOD)?;
        fs::write(self.path("go.sum"), GO_SUM)?;
        for (index, (name, package)) in PROGRAMS.iter().enumerate() {
            eprintln!("[{}/{}] {name}", index + 1, PROGRAMS.len());
            self.go(&[
                "build",
                "-trimpath",
                "-ldflags",
                &linker_flags(package),
                "-o",
                name,
                package,
            ])?;
        }

        let source = self.go(&["list", "-m", "-f", "{{.Dir}}", CLUSTER_API])?;
        let source = Path::new(source.trim());
        fs::write(self.path("metadata.yaml"), fs::read(source.join("metadata.yaml"))?)?;
        for (name, package) in &PROGRAMS[..3] {
            let config = source.join(&package[CLUSTER_API.len() + 1..]).join("config/default");
            let yaml = run(Command::new(self.path("kubectl")).arg("kustomize").arg(config))?;
            let objects = yaml
                .split("\n---\n")
                .map(serde_saphyr::from_str)
                .collect::<Result<Vec<Value>, _>>()?;
            fs::write(self.path(&format!("{name}.json")), serde_json::to_vec(&objects)?)?;
        }
        Ok(())
    }

    fn go(&self, arguments: &[&str]) -> Result<String> {
        run(Command::new("go")
            .args(arguments)
            .current_dir(&self.0)
            .env("CGO_ENABLED", "0")
            .env("GOWORK", "off"))
        .context("the lab needs Go 1.26 or later: https://go.dev/dl")
    }
}

/// Without its version, a program fails the version checks of the others.
fn linker_flags(package: &str) -> String {
    let (variables, version) = match package.starts_with(CLUSTER_API) {
        true => ("sigs.k8s.io/cluster-api/version", cluster_api_version()),
        false => ("k8s.io/component-base/version", kubernetes_version()),
    };
    let minor = version.split('.').nth(1).unwrap_or_default();
    format!(
        "-s -w -X {variables}.gitVersion={version} -X {variables}.gitMajor=1 -X {variables}.gitMinor={minor}"
    )
}

fn run(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}
