//! Builds the programs that `e2e/tools/go.mod` pins, once, into a cache outside the checkout.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::cache;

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
    /// Builds the programs of a management cluster, unless they are in the cache.
    pub fn ensure() -> Result<Self> {
        let folder = cache::folder("tools", &[GO_MOD, GO_SUM], |folder| {
            eprintln!(
                "Building the lab's programs into {}. This happens once, and takes about 7 minutes on two cores.",
                folder.display()
            );
            build(folder, &PROGRAMS)?;
            render_components(folder)
        });
        folder.map(Self)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

/// One more of Kubernetes' programs, built when it is first needed.
pub fn kubernetes_program(name: &str) -> Result<PathBuf> {
    program(name, &format!("k8s.io/kubernetes/cmd/{name}"))
}

/// The validator for Ignition's spec 2, from the module that Cluster API writes that with.
pub fn ignition_2_validator() -> Result<PathBuf> {
    program("ignition-validate", "github.com/flatcar/ignition/validate")
}

fn program(name: &str, package: &str) -> Result<PathBuf> {
    let folder =
        cache::folder(name, &[GO_MOD, GO_SUM], |folder| build(folder, &[(name, package)]))?;
    Ok(folder.join(name))
}

fn build(folder: &Path, programs: &[(&str, &str)]) -> Result<()> {
    fs::write(folder.join("go.mod"), GO_MOD)?;
    fs::write(folder.join("go.sum"), GO_SUM)?;
    for (index, (name, package)) in programs.iter().enumerate() {
        eprintln!("[{}/{}] building {name}", index + 1, programs.len());
        let linker = format!("-ldflags={}", linker_flags(package));
        // The linker would drop the debug information, so compiling it is lost time.
        let compiler = "-gcflags=all=-dwarf=false";
        go(folder, &["build", "-trimpath", compiler, &linker, "-o", name, package])?;
    }
    Ok(())
}

fn render_components(folder: &Path) -> Result<()> {
    let source = go(folder, &["list", "-m", "-f", "{{.Dir}}", CLUSTER_API])?;
    let source = Path::new(source.trim());
    fs::write(folder.join("metadata.yaml"), fs::read(source.join("metadata.yaml"))?)?;
    for (name, package) in &PROGRAMS[..3] {
        let config = source.join(&package[CLUSTER_API.len() + 1..]).join("config/default");
        let yaml = cache::run(Command::new(folder.join("kubectl")).arg("kustomize").arg(config))?;
        let objects =
            yaml.split("\n---\n").map(serde_saphyr::from_str).collect::<Result<Vec<Value>, _>>()?;
        fs::write(folder.join(format!("{name}.json")), serde_json::to_vec(&objects)?)?;
    }
    Ok(())
}

fn go(folder: &Path, arguments: &[&str]) -> Result<String> {
    cache::run(
        Command::new("go")
            .args(arguments)
            .current_dir(folder)
            .env("CGO_ENABLED", "0")
            .env("GOWORK", "off"),
    )
    .context("the lab needs Go 1.26 or later: https://go.dev/dl")
}

/// The linker flags that set a program's version. Without it, the others' version checks fail.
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
