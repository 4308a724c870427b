//! Installs Cluster API and CAPVE with the real `clusterctl init`, and runs their managers on the host.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use base64::prelude::*;
use capve_manifests::{PLACEHOLDER_IMAGE, PROVIDER, VERSION, write, write_repository};
use serde_json::{Value, json};

use crate::{
    Process, Shell,
    kubernetes::{ApiServer, Host},
    pki::Pair,
    shell::documents,
    tools::cluster_api_version,
};

/// Each of Cluster API's providers: its label, which names its program too; its name and type in
/// clusterctl; and its namespace.
const CLUSTER_API: [(&str, &str, &str, &str); 3] = [
    ("cluster-api", "cluster-api", "CoreProvider", "capi-system"),
    ("bootstrap-kubeadm", "kubeadm", "BootstrapProvider", "capi-kubeadm-bootstrap-system"),
    (
        "control-plane-kubeadm",
        "kubeadm",
        "ControlPlaneProvider",
        "capi-kubeadm-control-plane-system",
    ),
];
/// Flags that name ports, or that make sense only in a Pod.
const POD_FLAGS: [&str; 3] = ["--health-addr", "--diagnostics-address", "--insecure-diagnostics"];

pub struct Installer<'a> {
    pub host: &'a Host,
    pub server: &'a ApiServer,
    pub shell: &'a Shell,
}

impl Installer<'_> {
    /// Returns the running controllers. CAPVE's manager is installed, but not started.
    pub async fn install(&self, checkout: &Path, config: &Path) -> Result<Vec<Process>> {
        let (folder, ca) = (&self.host.folder, Pair::authority("webhooks")?);
        let serving = ca.server("127.0.0.1")?;
        write(&folder.join("webhooks/tls.crt"), &serving.certificate)?;
        write(&folder.join("webhooks/tls.key"), &serving.key)?;

        let capve = write_repository(checkout, &folder.join("repository"), PLACEHOLDER_IMAGE)?;
        let mut providers =
            vec![json!({"name": PROVIDER, "type": "InfrastructureProvider", "url": capve})];
        let mut webhook_ports = Vec::new();
        for (label, name, kind, _) in CLUSTER_API {
            let port = self.host.processes.free_port()?;
            let mut objects: Vec<Value> =
                serde_json::from_slice(&fs::read(self.host.tools.path(&format!("{label}.json")))?)?;
            objects.iter_mut().for_each(|object| point_webhooks_at(object, port, &ca));
            let components = folder
                .join(format!("repository/{label}/{}/components.yaml", cluster_api_version()));
            write(&components, &documents(&objects))?;
            fs::copy(
                self.host.tools.path("metadata.yaml"),
                components.with_file_name("metadata.yaml"),
            )?;
            providers.push(json!({"name": name, "type": kind, "url": components}));
            webhook_ports.push(port);
        }
        write(config, &json!({"providers": providers}).to_string())?;

        // clusterctl installs cert-manager unless it can create these two kinds.
        self.shell.apply(&["Issuer", "Certificate"].map(stub_definition)).await?;
        self.shell.run("kubectl wait --for=condition=Established crd --all").await?;
        // Without its rate limit of one reconcile a second, a rollout takes a fifth of the time.
        let gates = [
            ("CLUSTER_TOPOLOGY", "true"),
            ("EXP_RECONCILER_RATE_LIMITING", "false"),
            ("GOPROXY", "off"),
        ];
        self.shell
            .clone()
            .with(gates)
            .run(&format!("clusterctl init --infrastructure {PROVIDER}:{VERSION}"))
            .await?;

        // Started now, its garbage collector knows every kind at once, and not only after 30 s.
        let controller_manager = self.host.controller_manager(self.server)?;
        let managers = CLUSTER_API.into_iter().zip(webhook_ports).map(
            async |((label, .., namespace), port)| {
                let flags = [
                    format!("--webhook-port={port}"),
                    "--webhook-cert-dir=webhooks".to_owned(),
                    "--diagnostics-address=0".to_owned(),
                    "--leader-elect=false".to_owned(),
                ];
                self.start_manager(label, &self.host.tools.path(label), namespace, &flags).await
            },
        );
        let mut processes = futures::future::try_join_all(managers).await?;
        processes.push(controller_manager);
        Ok(processes)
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
        let kubeconfig = self.host.folder.join(format!("management/{log}.kubeconfig"));
        self.server.write_kubeconfig_for_token(&kubeconfig, namespace, token.trim())?;

        let name = |argument: &str| argument.split('=').next().unwrap_or_default().to_owned();
        let replaced: Vec<_> =
            POD_FLAGS.into_iter().chain(flags.iter().map(String::as_str)).map(name).collect();
        let mut arguments: Vec<String> =
            serde_json::from_value(pod["containers"][0]["args"].clone())?;
        arguments.retain(|argument| !replaced.contains(&name(argument)));

        let health_port = self.host.processes.free_port()?;
        let mut command = Command::new(program);
        command.env_clear().env("KUBECONFIG", kubeconfig).current_dir(&self.host.folder);
        command.args(arguments).args(flags).arg(format!("--health-addr=127.0.0.1:{health_port}"));
        let process = self.host.processes.spawn(log, &mut command)?;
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

fn stub_definition(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.cert-manager.io")},
        "spec": {
            "group": "cert-manager.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}
