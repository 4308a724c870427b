//! The baseline: a script that makes the fewest Proxmox calls, with no checks and no polling.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use capve_proxmox::{
    ByteSize, Client, Credentials, Endpoint, Https, NodeName, Params, Trust, Upid, VmConfig, VmId,
    VolumeId,
};
use capve_simulator::VmSummary;
use futures::{future::try_join_all, try_join};
use tokio::sync::Semaphore;

use super::stage::{Site, last};
use crate::proxmox::TOKEN_ID;

/// The most tasks that can queue for a storage's lock, with a margin, before the last times out.
const IN_LINE: usize = 16;
const FIRST_VMID: u32 = 1000;

pub struct Script<'a> {
    site: &'a Site,
    client: Client,
    is_shared: bool,
    line: Semaphore,
    bases: Vec<VmSummary>,
}

/// A VM that the script creates and deletes.
struct Job {
    node: NodeName,
    vmid: VmId,
    seed: VolumeId,
}

/// A client of the endpoint, or of the API of `node` itself.
fn connect(site: &Site, node: Option<&NodeName>) -> Result<Client> {
    let mut endpoint: Endpoint = site.server.url().parse()?;
    if let Some(node) = node {
        let address = site.simulator().address_of(node.as_str()).context("no such node")?;
        endpoint = endpoint.of_node(address.into());
    }
    let trust = Trust { ca_pem: Some(site.simulator().ca_pem()), ..Trust::default() };
    let credentials = Credentials::token(TOKEN_ID, &site.proxmox.token_secret)?;
    Ok(Client::new(Arc::new(Https::new(endpoint, &trust)?), credentials))
}

impl<'a> Script<'a> {
    /// A script that clones the base templates that the manager has built.
    pub fn new(site: &'a Site, is_shared: bool) -> Result<Self> {
        let client = connect(site, None)?;
        let line = Semaphore::new(if is_shared { IN_LINE } else { Semaphore::MAX_PERMITS });
        Ok(Self { site, client, is_shared, line, bases: site.simulator().vms() })
    }

    /// How long making and deleting a VM on each of `nodes` takes, by the profile alone.
    pub fn on_paper(&self, nodes: &[String]) -> (f64, f64) {
        let sharing = |node| nodes.iter().filter(|other| self.is_shared || *other == node).count();
        let time = &self.site.simulator().profile().timing;
        let locked = time.allocate * nodes.iter().map(sharing).max().unwrap_or(0) as u32;
        let making = locked + time.link + time.small_task + time.start + 4 * time.request;
        let seed = time.small_task + time.allocate;
        let deleting = time.shutdown + locked + time.destroy + seed + 3 * time.request;
        (making.as_secs_f64(), deleting.as_secs_f64())
    }

    /// Makes a VM on each of `nodes`, and deletes them. Returns when each ran, and how long the deletion took.
    pub async fn run(&self, nodes: &[String]) -> Result<(Vec<f64>, f64)> {
        let job = |(node, vmid): (&String, u32)| {
            let seed = format!("local:iso/floor-{vmid}.iso").parse()?;
            anyhow::Ok(Job { node: node.parse()?, vmid: vmid.try_into()?, seed })
        };
        let jobs = nodes.iter().zip(FIRST_VMID..).map(job).collect::<Result<Vec<_>>>()?;
        let start = self.site.simulator().second();
        try_join_all(jobs.iter().map(|job| self.make(job))).await?;
        let end = self.site.simulator().second();
        try_join_all(jobs.iter().map(|job| self.delete(job))).await?;
        let running = self.site.ends("qmstart", start, jobs.len(), |_| true).await?;
        Ok((running, last(&self.site.ends("imgdel", end, jobs.len(), |_| true).await?)))
    }

    async fn make(&self, Job { node, vmid, seed }: &Job) -> Result<()> {
        let (client, unread) = (&self.client, VmConfig::default());
        let base = self.bases.iter().find(|base| self.is_shared || base.node == node.as_str());
        let base = base.context("the manager has built no base")?;
        let clone = async {
            let _turn = self.line.acquire().await?;
            let params = Params::new().with("full", false).with("target", node.as_str());
            self.end(
                client.clone_vm(&base.node.parse()?, base.vmid.try_into()?, *vmid, params).await?,
            )
            .await
        };
        let upload = async {
            let direct = connect(self.site, Some(node))?;
            self.end(direct.upload(node, node, seed, &[0; 1 << 16]).await?).await
        };
        try_join!(clone, upload)?;
        let config = Params::new()
            .with("net0", "virtio,bridge=vmbr0")
            .with("scsi30", format!("{seed},media=cdrom"));
        client.update_vm(node, *vmid, &unread, config).await?;
        self.end(client.resize_disk(node, *vmid, &unread, "scsi0", ByteSize::gib(20)).await?)
            .await?;
        self.end(client.start_vm(node, *vmid).await?).await
    }

    async fn delete(&self, Job { node, vmid, seed }: &Job) -> Result<()> {
        self.end(self.client.shut_down_vm(node, *vmid, Duration::from_secs(60)).await?).await?;
        let turn = self.line.acquire().await?;
        self.end(self.client.destroy_vm(node, *vmid).await?).await?;
        drop(turn);
        self.end(self.client.delete_volume(node, seed).await?).await
    }

    async fn end(&self, task: Upid) -> Result<()> {
        let status = self.site.simulator().until_ended(&task.to_string()).await;
        ensure!(status.as_deref() == Some("OK"), "the script's {task} ended with {status:?}");
        Ok(())
    }
}
