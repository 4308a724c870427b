//! etcd, and the API servers that share it.

use std::{
    fs,
    net::SocketAddrV4,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use base64::prelude::*;
use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::{
    Process,
    persistent_state::PersistentState,
    pki::Pair,
    processes::Processes,
    tools::{GO_RUNTIME, Tools},
};

/// The etcd, programs and folder that the lab's API servers share.
pub struct Host {
    pub tools: Tools,
    pub folder: PathBuf,
    pub persistent: PersistentState,
    etcd_url: String,
    _etcd: Process,
    pub processes: Processes,
}

pub struct ApiServer {
    pub client: Client,
    /// The path of an administrator's kubeconfig.
    pub kubeconfig: PathBuf,
    process: Mutex<(Command, Option<Process>)>,
}

impl Host {
    pub async fn start(tools: Tools, folder: &Path, persistent: PersistentState) -> Result<Self> {
        let processes = Processes::new(&folder.join("logs"))?;
        let url =
            |name| anyhow::Ok(format!("https://127.0.0.1:{}", persistent.port(name, &processes)?));
        let (etcd_url, peer_url, health_port) =
            (url("etcd")?, url("etcd-peer")?, processes.free_port()?);
        // Loopback is open to every user of this machine, and etcd has every Secret.
        let ca = Pair::authority("etcd")?;
        ca.server("127.0.0.1")?.write(&folder.join("etcd-tls"), "tls")?;
        fs::write(folder.join("etcd-tls/ca.crt"), ca.certificate)?;
        let mut etcd = Command::new(tools.path("etcd"));
        etcd.env_clear().envs(GO_RUNTIME).current_dir(folder).args([
            "--data-dir=etcd",
            &format!("--unsafe-no-fsync={}", !persistent.last()),
            "--log-level=warn",
            &format!("--listen-client-urls={etcd_url}"),
            &format!("--advertise-client-urls={etcd_url}"),
            &format!("--listen-peer-urls={peer_url}"),
            &format!("--initial-advertise-peer-urls={peer_url}"),
            &format!("--initial-cluster=default={peer_url}"),
            &format!("--listen-metrics-urls=http://127.0.0.1:{health_port}"),
        ]);
        for side in ["--", "--peer-"] {
            let flags = [
                "client-cert-auth",
                "trusted-ca-file=etcd-tls/ca.crt",
                "cert-file=etcd-tls/tls.crt",
                "key-file=etcd-tls/tls.key",
            ];
            etcd.args(flags.map(|flag| format!("{side}{flag}")));
        }
        let etcd = processes.spawn("etcd", &mut etcd)?;
        etcd.ready_on(health_port).await?;
        Ok(Self { tools, folder: folder.to_owned(), persistent, etcd_url, _etcd: etcd, processes })
    }

    /// Starts an API server at `address`. `name` picks its folder, its log and its part of etcd.
    pub async fn api_server(
        &self,
        name: &str,
        address: SocketAddrV4,
        ca: &Pair,
        service_account_key: &str,
    ) -> Result<ApiServer> {
        let (ip, port) = (address.ip(), address.port());
        ensure!(ip.is_loopback(), "an API server of the lab must be on loopback, not at {ip}");
        let (folder, url, serving) =
            (self.folder.join(name), format!("https://{address}"), ca.server(&ip.to_string())?);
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
        command.env_clear().envs(GO_RUNTIME).current_dir(&folder).args([
            &format!("--etcd-servers={}", self.etcd_url),
            "--etcd-cafile=../etcd-tls/ca.crt",
            "--etcd-certfile=../etcd-tls/tls.crt",
            "--etcd-keyfile=../etcd-tls/tls.key",
            &format!("--etcd-prefix=/{name}"),
            &format!("--secure-port={port}"),
            &format!("--service-account-issuer={url}"),
            &format!("--bind-address={ip}"),
            &format!("--advertise-address={ip}"),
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
        write_kubeconfig(&kubeconfig, &url, &ca.certificate, user)?;
        let client = connect(&kubeconfig).await?;
        process.ready(|| is_ready(&client)).await?;
        Ok(ApiServer { client, kubeconfig, process: Mutex::new((command, Some(process))) })
    }
}

impl ApiServer {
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

fn write_kubeconfig(path: &Path, url: &str, ca: &str, user: Value) -> Result<()> {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": url, "certificate-authority-data": BASE64_STANDARD.encode(ca)}}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": "default"}}],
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
