//! etcd, and the API servers that share it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use base64::prelude::*;
use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::{Process, pki::Pair, processes::Processes, tools::Tools};

/// What is needed to start an API server.
pub struct Host {
    pub tools: Tools,
    pub folder: PathBuf,
    etcd_url: String,
    _etcd: Process,
    pub processes: Processes,
}

pub struct ApiServer {
    pub client: Client,
    /// Logs in as an administrator.
    pub kubeconfig: PathBuf,
    url: String,
    ca: String,
    process: Mutex<(Command, Option<Process>)>,
}

impl Host {
    pub async fn start(tools: Tools, folder: &Path) -> Result<Self> {
        let processes = Processes::new(&folder.join("logs"))?;
        let (port, peer_port) = (processes.free_port()?, processes.free_port()?);
        let (etcd_url, peer_url) =
            (format!("http://127.0.0.1:{port}"), format!("http://127.0.0.1:{peer_port}"));
        let mut etcd = Command::new(tools.path("etcd"));
        etcd.env_clear().current_dir(folder).args([
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            "--log-level=warn",
            &format!("--listen-client-urls={etcd_url}"),
            &format!("--advertise-client-urls={etcd_url}"),
            &format!("--listen-peer-urls={peer_url}"),
            &format!("--initial-advertise-peer-urls={peer_url}"),
            &format!("--initial-cluster=default={peer_url}"),
        ]);
        let etcd = processes.spawn("etcd", &mut etcd)?;
        etcd.ready_on(port).await?;
        Ok(Self { tools, folder: folder.to_owned(), etcd_url, _etcd: etcd, processes })
    }

    /// Starts an API server on 127.0.0.1. `name` picks its folder, its log and its part of etcd.
    pub async fn api_server(
        &self,
        name: &str,
        port: u16,
        ca: &Pair,
        service_account_key: &str,
    ) -> Result<ApiServer> {
        let (folder, url, serving) =
            (self.folder.join(name), format!("https://127.0.0.1:{port}"), ca.server("127.0.0.1")?);
        fs::create_dir_all(&folder)?;
        let verifying_key = rcgen::KeyPair::from_pem(service_account_key)?.public_key_pem();
        for (file, pem) in [
            ("sa.pub", &*verifying_key),
            ("ca.crt", &*ca.certificate),
            ("tls.crt", &serving.certificate),
            ("tls.key", &serving.key),
            ("sa.key", service_account_key),
        ] {
            fs::write(folder.join(file), pem)?;
        }
        let mut command = Command::new(self.tools.path("kube-apiserver"));
        command.env_clear().current_dir(&folder).args([
            &format!("--etcd-servers={}", self.etcd_url),
            &format!("--etcd-prefix=/{name}"),
            &format!("--secure-port={port}"),
            &format!("--service-account-issuer={url}"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--client-ca-file=ca.crt",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            // No Node has an address of this type, so a port-forward dials nothing.
            "--kubelet-preferred-address-types=ExternalDNS",
        ]);
        let process = self.processes.spawn(&format!("kube-apiserver-{name}"), &mut command)?;

        let (administrator, kubeconfig) = (ca.administrator()?, folder.join("kubeconfig"));
        let user = json!({
            "client-certificate-data": BASE64_STANDARD.encode(administrator.certificate),
            "client-key-data": BASE64_STANDARD.encode(administrator.key),
        });
        write_kubeconfig(&kubeconfig, &url, &ca.certificate, "default", user)?;
        let client = connect(&kubeconfig).await?;
        process.ready(|| is_ready(&client)).await?;
        Ok(ApiServer {
            client,
            kubeconfig,
            url,
            ca: ca.certificate.clone(),
            process: Mutex::new((command, Some(process))),
        })
    }

    /// Starts the controllers that a management cluster cannot do without.
    pub fn controller_manager(&self, server: &ApiServer) -> Result<Process> {
        let mut command = Command::new(self.tools.path("kube-controller-manager"));
        command.env_clear().arg("--kubeconfig").arg(&server.kubeconfig).args([
            "--controllers=garbage-collector-controller,namespace-controller,clusterrole-aggregation-controller,serviceaccount-controller",
            "--secure-port=0",
            "--leader-elect=false",
        ]);
        self.processes.spawn("kube-controller-manager", &mut command)
    }
}

impl ApiServer {
    pub fn write_kubeconfig_for_token(
        &self,
        path: &Path,
        namespace: &str,
        token: &str,
    ) -> Result<()> {
        write_kubeconfig(path, &self.url, &self.ca, namespace, json!({"token": token}))
    }

    /// Kills the server, and starts it again.
    pub async fn restart(&self, host: &Host) -> Result<()> {
        let (command, process) = &mut *self.process.lock().await;
        *process = None;
        process
            .insert(host.processes.spawn("kube-apiserver-restarted", command)?)
            .ready(|| is_ready(&self.client))
            .await
    }
}

async fn is_ready(client: &Client) -> Result<()> {
    Ok(client.request_text(http::Request::get("/readyz").body(Vec::new())?).await.map(drop)?)
}

fn write_kubeconfig(path: &Path, url: &str, ca: &str, namespace: &str, user: Value) -> Result<()> {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": url, "certificate-authority-data": BASE64_STANDARD.encode(ca)}}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}],
    });
    Ok(fs::write(path, kubeconfig.to_string())?)
}

async fn connect(kubeconfig: &Path) -> Result<Client> {
    let mut config =
        Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &Default::default())
            .await?;
    // A proxy from the environment could not reach our loopback.
    config.proxy_url = None;
    Ok(config.try_into()?)
}
