//! Installs Cluster API and CAPVE with the real `clusterctl init`, and runs their managers on the host.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use base64::prelude::*;
use capve_manifests::{PROVIDER, VERSION, write};
use serde_json::{Value, json};

use crate::{
    Process, Shell,
    kubernetes::Host,
    pki::Pair,
    shell::documents,
    tools::{GO_RUNTIME, IPAM, provider_version},
};

/// Each provider besides CAPVE: its label, which names its program too; its name and type in
/// clusterctl; and its namespace.
const PROVIDERS: [(&str, &str, &str, &str); 4] = [
    ("cluster-api", "cluster-api", "CoreProvider", "capi-system"),
    ("bootstrap-kubeadm", "kubeadm", "BootstrapProvider", "capi-kubeadm-bootstrap-system"),
    (
        "control-plane-kubeadm",
        "kubeadm",
        "ControlPlaneProvider",
        "capi-kubeadm-control-plane-system",
    ),
    (IPAM, "in-cluster", "IPAMProvider", IPAM_NAMESPACE),
];
const IPAM_NAMESPACE: &str = "capi-ipam-in-cluster-system";
pub const MANAGEMENT: &str = "management";
/// Flags that name ports, or that make sense only in a Pod.
const POD_FLAGS: [&str; 3] = ["--health-addr", "--diagnostics-address", "--insecure-diagnostics"];

/// Installs providers into the cluster that the shell's kubectl reaches.
pub struct Installer<'a> {
    pub host: &'a Host,
    pub shell: &'a Shell,
    /// The cluster's name, for its folder and, unless it is `management`, the prefix of its logs.
    pub name: &'a str,
}

impl Installer<'_> {
    /// Installs the providers, CAPVE from `components`, and returns the running controllers.
    /// CAPVE's manager is not started.
    pub async fn install(&self, components: &Path) -> Result<Vec<Process>> {
        let Self { host, name, .. } = self;
        let ca =
            host.persistent.keep(&format!("{name}-webhooks"), || Pair::authority("webhooks"))?;
        ca.server("127.0.0.1")?.write(&self.folder().join("webhooks"), "tls")?;
        let ports = PROVIDERS
            .iter()
            .map(|(label, ..)| host.persistent.port(&format!("{name}-{label}"), &host.processes));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        if !host.persistent.is_complete() {
            self.write_config(components, &ca, &ports)?;
            self.run_clusterctl_init().await?;
        } else if self.shell.list(&format!("deployments -n {IPAM_NAMESPACE}")).await?.is_empty() {
            // The first release made this management cluster.
            self.write_config(components, &ca, &ports)?;
            let shell = self.shell.clone().with([("GOPROXY", "off")]);
            shell.run("clusterctl init --ipam in-cluster").await?;
        }

        // Started now, its garbage collector knows every kind at once, and not only after 30 s.
        let controller_manager = self.start_controller_manager()?;
        let managers =
            PROVIDERS.into_iter().zip(ports).map(async |((label, .., namespace), port)| {
                let flags = [
                    format!("--webhook-port={port}"),
                    "--webhook-cert-dir=webhooks".to_owned(),
                    "--diagnostics-address=0".to_owned(),
                    "--leader-elect=false".to_owned(),
                ];
                self.start_manager(label, &host.tools.path(label), namespace, &flags).await
            });
        let mut processes = futures::future::try_join_all(managers).await?;
        processes.push(controller_manager);
        Ok(processes)
    }

    /// Applies CAPVE's components alone.
    pub async fn install_bare(&self, components: &Path) -> Result<()> {
        self.establish(
            &self.shell.pipe("clusterctl generate yaml", &fs::read_to_string(components)?).await?,
        )
        .await
    }

    pub async fn add_cluster_api_kinds(&self) -> Result<()> {
        let mut objects: Vec<Value> =
            serde_json::from_slice(&fs::read(self.host.tools.path("cluster-api.json"))?)?;
        objects.retain(|object| object["kind"] == "CustomResourceDefinition");
        objects.iter_mut().for_each(|it| it["spec"]["conversion"] = json!({"strategy": "None"}));
        self.establish(&documents(&objects)).await
    }

    async fn establish(&self, manifest: &str) -> Result<()> {
        self.shell.pipe("kubectl apply --server-side -f -", manifest).await?;
        self.shell.run("kubectl wait --for=condition=Established crd --all").await.map(drop)
    }

    fn folder(&self) -> PathBuf {
        self.host.folder.join(self.name)
    }

    fn spawn(&self, log: &str, command: &mut Command) -> Result<Process> {
        let prefix =
            if self.name == MANAGEMENT { String::new() } else { format!("{}-", self.name) };
        self.host.processes.spawn(&format!("{prefix}{log}"), command.current_dir(self.folder()))
    }

    fn write_config(&self, capve: &Path, ca: &Pair, webhook_ports: &[u16]) -> Result<()> {
        let mut providers =
            vec![json!({"name": PROVIDER, "type": "InfrastructureProvider", "url": capve})];
        for ((label, name, kind, _), port) in PROVIDERS.into_iter().zip(webhook_ports) {
            let program = self.host.tools.path(label);
            let mut objects: Vec<Value> =
                serde_json::from_slice(&fs::read(program.with_extension("json"))?)?;
            objects.iter_mut().for_each(|object| point_webhooks_at(object, *port, ca));
            let components = self
                .folder()
                .join(format!("repository/{label}/{}/components.yaml", provider_version(label)));
            write(&components, &documents(&objects))?;
            fs::copy(
                program.with_file_name("metadata.yaml"),
                components.with_file_name("metadata.yaml"),
            )?;
            providers.push(json!({"name": name, "type": kind, "url": components}));
        }
        let config =
            Path::new(&self.shell.variables["XDG_CONFIG_HOME"]).join("cluster-api/clusterctl.yaml");
        Ok(write(&config, &json!({"providers": providers}).to_string())?)
    }

    async fn run_clusterctl_init(&self) -> Result<()> {
        // clusterctl installs cert-manager unless it can create these two kinds.
        self.shell
            .apply(&["Issuer", "Certificate"].map(|kind| stub_definition("cert-manager.io", kind)))
            .await?;
        self.shell.run("kubectl wait --for=condition=Established crd --all").await?;
        // Without its rate limit of one reconcile a second, a rollout takes a fifth of the time.
        let gates = [
            ("CLUSTER_TOPOLOGY", "true"),
            ("EXP_RECONCILER_RATE_LIMITING", "false"),
            ("EXP_KUBEADM_BOOTSTRAP_FORMAT_IGNITION", "true"),
            ("GOPROXY", "off"),
        ];
        let shell = self.shell.clone().with(gates);
        shell
            .run(&format!(
                "clusterctl init --ipam in-cluster --infrastructure {PROVIDER}:{VERSION}"
            ))
            .await
            .map(drop)
    }

    /// Starts kube-controller-manager, with only the controllers that a management cluster needs.
    fn start_controller_manager(&self) -> Result<Process> {
        let mut command = Command::new(self.host.tools.path("kube-controller-manager"));
        command.env_clear().envs(GO_RUNTIME).arg("--kubeconfig").arg(&self.shell.variables["KUBECONFIG"]).args([
            "--controllers=garbage-collector-controller,namespace-controller,clusterrole-aggregation-controller,serviceaccount-controller",
            "--secure-port=0",
            "--leader-elect=false",
        ]);
        self.spawn("kube-controller-manager", &mut command)
    }

    /// Runs the Deployment of `namespace` on the host: with its arguments, and as its ServiceAccount.
    /// `flags` replace the arguments of the same name.
    pub async fn start_manager(
        &self,
        log: &str,
        program: &Path,
        namespace: &str,
        flags: &[String],
    ) -> Result<Process> {
        let deployments = self.shell.list(&format!("deployments -n {namespace}")).await?;
        let pod = &deployments.first().context("no Deployment was installed")?["spec"]["template"]
            ["spec"];
        let account = pod["serviceAccountName"].as_str().unwrap_or_default();
        let token = self
            .shell
            .run(&format!("kubectl create token {account} -n {namespace} --duration 8760h"))
            .await?;
        let mut config: Value =
            serde_saphyr::from_slice(&fs::read(&self.shell.variables["KUBECONFIG"])?)?;
        config["users"][0]["user"] = json!({"token": token.trim()});
        config["contexts"][0]["context"]["namespace"] = json!(namespace);
        let kubeconfig = self.folder().join(format!("{log}.kubeconfig"));
        write(&kubeconfig, &config.to_string())?;

        let name = |argument: &str| argument.split('=').next().unwrap_or_default().to_owned();
        let replaced: Vec<_> =
            POD_FLAGS.into_iter().chain(flags.iter().map(String::as_str)).map(name).collect();
        let mut arguments: Vec<String> =
            serde_json::from_value(pod["containers"][0]["args"].clone())?;
        arguments.retain(|argument| !replaced.contains(&name(argument)));

        let health_port = self.host.processes.free_port()?;
        let mut command = Command::new(program);
        command.env_clear().envs(GO_RUNTIME).env("KUBECONFIG", kubeconfig);
        let health_flag =
            if namespace == IPAM_NAMESPACE { "health-probe-bind-address" } else { "health-addr" };
        command.args(arguments).args(flags).arg(format!("--{health_flag}=127.0.0.1:{health_port}"));
        let process = self.spawn(log, &mut command)?;
        process.ready_on(health_port).await?;
        Ok(process)
    }
}

/// Swaps every webhook's Service, which has no endpoints here, for a loopback URL.
fn point_webhooks_at(value: &mut Value, port: u16, ca: &Pair) {
    if let Some(path) = value.pointer("/clientConfig/service/path").and_then(Value::as_str) {
        let url = format!("https://127.0.0.1:{port}{path}");
        value["clientConfig"] =
            json!({"url": url, "caBundle": BASE64_STANDARD.encode(&ca.certificate)});
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| point_webhooks_at(item, port, ca)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| point_webhooks_at(field, port, ca))
        }
        _ => {}
    }
}

/// A CRD that takes any fields.
fn stub_definition(group: &str, kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}
