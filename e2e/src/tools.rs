//! Builds the programs that the `go.mod` files in `e2e/tools` pin, once, into a cache outside the checkout.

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
const IPAM_GO_MOD: &str = include_str!("../tools/ipam/go.mod");
const IPAM_GO_SUM: &str = include_str!("../tools/ipam/go.sum");
const IPAM_MODULE: &str = "sigs.k8s.io/cluster-api-ipam-provider-in-cluster";
/// clusterctl's label of the in-cluster IPAM provider.
pub const IPAM: &str = "ipam-in-cluster";
const CLUSTER_API: &str = "sigs.k8s.io/cluster-api";

/// The environment that the programs run in. By default they spend a fifth of their time on
/// collecting garbage, so this trades memory for it.
pub const GO_RUNTIME: [(&str, &str); 2] = [("GOGC", "400"), ("GOMEMLIMIT", "1200MiB")];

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

/// The Go packages that the programs spend most of their time in.
const BUSY_PACKAGES: [&str; 5] = [
    "std",
    "golang.org/x/...",
    "k8s.io/apimachinery/...",
    "sigs.k8s.io/json/...",
    "sigs.k8s.io/structured-merge-diff/...",
];

/// The folders with the programs. Beside a provider's program are its components, as
/// `<provider>.json`, and its `metadata.yaml`.
#[derive(Clone)]
pub struct Tools {
    main: PathBuf,
    ipam: PathBuf,
}

/// The pinned version of a Go module, such as `v1.36.3`.
fn version_of(module: &str) -> &'static str {
    let go_mod = if module == IPAM_MODULE { IPAM_GO_MOD } else { GO_MOD };
    let mut words = go_mod.split_whitespace().skip_while(|word| *word != "require");
    words.by_ref().find(|word| *word == module).and(words.next()).unwrap_or_default()
}

pub fn kubernetes_version() -> &'static str {
    version_of("k8s.io/kubernetes")
}

/// The version of the provider that has this label in clusterctl.
pub fn provider_version(label: &str) -> &'static str {
    version_of(if label == IPAM { IPAM_MODULE } else { CLUSTER_API })
}

impl Tools {
    /// Builds the programs of a management cluster, unless they are in the cache.
    pub fn ensure() -> Result<Self> {
        let main = cache::folder("tools", &[GO_MOD, GO_SUM], |folder| {
            eprintln!(
                "Building the lab's programs into {}. This happens once, and takes about 7 minutes on two cores.",
                folder.display()
            );
            build(folder, [GO_MOD, GO_SUM], &PROGRAMS)?;
            render_components(folder, &folder.join("kubectl"), CLUSTER_API, &PROGRAMS[..3])
        })?;
        let ipam = cache::folder(IPAM, &[IPAM_GO_MOD, IPAM_GO_SUM], |folder| {
            let programs = [(IPAM, IPAM_MODULE)];
            build(folder, [IPAM_GO_MOD, IPAM_GO_SUM], &programs)?;
            render_components(folder, &main.join("kubectl"), IPAM_MODULE, &programs)
        })?;
        Ok(Self { main, ipam })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        if name == IPAM { self.ipam.join(name) } else { self.main.join(name) }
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
    let folder = cache::folder(name, &[GO_MOD, GO_SUM], |folder| {
        build(folder, [GO_MOD, GO_SUM], &[(name, package)])
    })?;
    Ok(folder.join(name))
}

fn build(folder: &Path, [go_mod, go_sum]: [&str; 2], programs: &[(&str, &str)]) -> Result<()> {
    fs::write(folder.join("go.mod"), go_mod)?;
    fs::write(folder.join("go.sum"), go_sum)?;
    let compiler = compiler_flags();
    let cores = std::thread::available_parallelism()?.to_string();
    for (index, (name, package)) in programs.iter().enumerate() {
        eprintln!("[{}/{}] building {name}", index + 1, programs.len());
        let linker = format!("-ldflags={}", linker_flags(package));
        let mut arguments = vec!["build", "-p", &cores, "-trimpath", &linker, "-o", name];
        arguments.extend(compiler.iter().map(String::as_str));
        arguments.push(package);
        go(folder, &arguments)?;
    }
    Ok(())
}

/// The flags that keep compiling short. The linker would drop the debug information anyway.
/// Inlining takes a quarter of the time, so only the busy packages get it.
fn compiler_flags() -> Vec<String> {
    let mut flags = vec!["-gcflags=all=-dwarf=false -l".to_owned()];
    flags.extend(BUSY_PACKAGES.map(|packages| format!("-gcflags={packages}=-dwarf=false")));
    flags
}

fn render_components(
    folder: &Path,
    kubectl: &Path,
    module: &str,
    providers: &[(&str, &str)],
) -> Result<()> {
    let source = go(folder, &["list", "-m", "-f", "{{.Dir}}", module])?;
    let source = Path::new(source.trim());
    fs::write(folder.join("metadata.yaml"), fs::read(source.join("metadata.yaml"))?)?;
    for (name, package) in providers {
        let config =
            source.join(package[module.len()..].trim_start_matches('/')).join("config/default");
        let yaml = cache::run(Command::new(kubectl).arg("kustomize").arg(config))?;
        let mut objects =
            yaml.split("\n---\n").map(serde_saphyr::from_str).collect::<Result<Vec<Value>, _>>()?;
        objects.iter_mut().for_each(remove_descriptions);
        fs::write(folder.join(format!("{name}.json")), serde_json::to_vec(&objects)?)?;
    }
    Ok(())
}

/// Descriptions are two thirds of a CRD, which the API server and clusterctl read many times.
fn remove_descriptions(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_descriptions),
        Value::Object(fields) => {
            fields.retain(|name, field| name != "description" || !field.is_string());
            fields.values_mut().for_each(remove_descriptions);
        }
        _ => {}
    }
}

fn go(folder: &Path, arguments: &[&str]) -> Result<String> {
    cache::run(
        Command::new("go")
            .args(arguments)
            .current_dir(folder)
            .env("CGO_ENABLED", "0")
            // The compiler otherwise spends much of its time collecting garbage.
            .env("GOGC", "400")
            // One compiler for each core does less work than several threads in each.
            .env("GOMAXPROCS", "1")
            .env("GOWORK", "off"),
    )
    .context("the lab needs Go 1.26 or later: https://go.dev/dl")
}

/// The linker flags that set a program's version. Without it, the others' version checks fail.
fn linker_flags(package: &str) -> String {
    let (variables, version) = match package.starts_with(CLUSTER_API) {
        true => ("sigs.k8s.io/cluster-api/version", version_of(CLUSTER_API)),
        false => ("k8s.io/component-base/version", kubernetes_version()),
    };
    let minor = version.split('.').nth(1).unwrap_or_default();
    format!(
        "-s -w -X {variables}.gitVersion={version} -X {variables}.gitMajor=1 -X {variables}.gitMinor={minor}"
    )
}
