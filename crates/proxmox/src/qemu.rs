//! Calls about one VM.

use std::{net::IpAddr, time::Duration};

use serde::Deserialize;

use crate::{
    ByteSize, Client, Error, GuestEntry, Mac, NodeName, Params, Route, StorageId, Upid, VmConfig,
    VmId, client::Call, lenient,
};

/// Whether a VM runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Running,
    Stopped,
    /// The process exists but the guest does not run: paused, suspended, or halted by an I/O error.
    Paused,
}

impl Power {
    fn from_run_state(state: &str) -> Option<Self> {
        match state {
            "" | "unknown" => None,
            // QEMU holds a guest for a moment at the end of a migration or snapshot; that is no fault.
            "running" | "inmigrate" | "finish-migrate" | "postmigrate" | "save-vm" => {
                Some(Self::Running)
            }
            "stopped" => Some(Self::Stopped),
            _ => Some(Self::Paused),
        }
    }
}

impl GuestEntry {
    /// The sampled state, if there is a sample.
    pub fn power(&self) -> Option<Power> {
        Power::from_run_state(&self.status)
    }
}

/// A network interface, as the guest describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestInterface {
    pub mac: Option<Mac>,
    /// The interface's addresses, each with its prefix length.
    pub addresses: Vec<(IpAddr, Option<u8>)>,
}

pub(crate) fn on_vm(route: Route, node: &NodeName, vmid: VmId) -> Call {
    Call::on(route, node).path("{vmid}", vmid)
}

impl Client {
    /// Takes `vmid` before it answers, so that of two calls for one VMID only one succeeds.
    pub async fn create_vm(
        &self,
        node: &NodeName,
        vmid: VmId,
        config: Params,
    ) -> Result<Upid, Error> {
        self.send(Call::on(Route::CreateVm, node).params(&config.with("vmid", vmid))).await
    }

    /// Clones `source`, which is on `node`. The new VMID is taken only once the task runs, so after
    /// a failure it may be anyone's.
    pub async fn clone_vm(
        &self,
        node: &NodeName,
        source: VmId,
        new: VmId,
        params: Params,
    ) -> Result<Upid, Error> {
        self.send(on_vm(Route::CloneVm, node, source).params(&params.with("newid", new))).await
    }

    /// The VM counts as a template before the task has made its disks fit for linked clones.
    pub async fn make_template(&self, node: &NodeName, vmid: VmId) -> Result<Upid, Error> {
        self.send(on_vm(Route::MakeTemplate, node, vmid).params(&Params::new())).await
    }

    /// A VM on another node fails just as a missing one does.
    pub async fn vm_config(&self, node: &NodeName, vmid: VmId) -> Result<VmConfig, Error> {
        self.send(on_vm(Route::Config, node, vmid)).await
    }

    /// The keys whose change or removal waits for the VM's next start.
    pub async fn pending_keys(&self, node: &NodeName, vmid: VmId) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        struct Entry {
            key: String,
            pending: Option<serde::de::IgnoredAny>,
            #[serde(default, deserialize_with = "lenient::number")]
            delete: u64,
        }

        let entries: Vec<Entry> = self.send(on_vm(Route::Pending, node, vmid)).await?;
        let pending = entries.into_iter().filter(|it| it.pending.is_some() || it.delete > 0);
        // Proxmox lists them in another order each time.
        let mut keys = Vec::from_iter(pending.map(|entry| entry.key));
        keys.sort();
        Ok(keys)
    }

    /// Changes a VM's config, or fails if that is no longer the one that was `read`.
    pub async fn update_vm(
        &self,
        node: &NodeName,
        vmid: VmId,
        read: &VmConfig,
        changes: Params,
    ) -> Result<(), Error> {
        let params = changes.with("digest", read.get("digest"));
        self.send(on_vm(Route::UpdateConfig, node, vmid).params(&params)).await
    }

    /// Changes a VM's config as `update_vm` does, but in a task: making disks may outlast a
    /// request.
    pub async fn update_vm_in_task(
        &self,
        node: &NodeName,
        vmid: VmId,
        read: &VmConfig,
        changes: Params,
    ) -> Result<Upid, Error> {
        let params = changes.with("digest", read.get("digest"));
        self.send(on_vm(Route::UpdateConfigInTask, node, vmid).params(&params)).await
    }

    /// Copies `disk` whole, and frees the original. Fails if the VM's config is no longer the one that was `read`.
    pub async fn move_disk(
        &self,
        node: &NodeName,
        vmid: VmId,
        read: &VmConfig,
        disk: &str,
        to: &StorageId,
        format: Option<&str>,
    ) -> Result<Upid, Error> {
        let params = (Params::new().with("disk", disk).with("storage", to.as_str()))
            .with("delete", true)
            .with("format", format)
            .with("digest", read.get("digest"));
        self.send(on_vm(Route::MoveDisk, node, vmid).params(&params)).await
    }

    /// Grows `disk` to an absolute size, so that a repeat is harmless. Its task fails if the VM's
    /// config is no longer the one that was `read`.
    pub async fn resize_disk(
        &self,
        node: &NodeName,
        vmid: VmId,
        read: &VmConfig,
        disk: &str,
        size: ByteSize,
    ) -> Result<Upid, Error> {
        let params =
            Params::new().with("disk", disk).with("size", size).with("digest", read.get("digest"));
        self.send(on_vm(Route::Resize, node, vmid).params(&params)).await
    }

    pub async fn vm_power(&self, node: &NodeName, vmid: VmId) -> Result<Power, Error> {
        #[derive(Deserialize)]
        struct Status {
            status: String,
            qmpstatus: Option<String>,
        }

        let status: Status = self.send(on_vm(Route::Status, node, vmid)).await?;
        (status.qmpstatus.as_deref().and_then(Power::from_run_state))
            .or_else(|| Power::from_run_state(&status.status))
            .ok_or_else(|| Error::BadReply(format!("VM {vmid} has no status")))
    }

    pub async fn start_vm(&self, node: &NodeName, vmid: VmId) -> Result<Upid, Error> {
        self.send(on_vm(Route::Start, node, vmid).params(&Params::new())).await
    }

    /// Asks the guest to shut down, and cuts the power after `grace`.
    pub async fn shut_down_vm(
        &self,
        node: &NodeName,
        vmid: VmId,
        grace: Duration,
    ) -> Result<Upid, Error> {
        let params = Params::new().with("timeout", grace.as_secs()).with("forceStop", true);
        self.send(on_vm(Route::Shutdown, node, vmid).params(&params)).await
    }

    /// Destroys a stopped VM with the disks that its config names and its HA, backup and
    /// replication entries. Proxmox offers no way to make this depend on the VM's identity.
    pub async fn destroy_vm(&self, node: &NodeName, vmid: VmId) -> Result<Upid, Error> {
        self.send(on_vm(Route::DestroyVm, node, vmid).params(&Params::new().with("purge", true)))
            .await
    }

    /// A text file of the guest's, through its agent. A missing file fails as a silent agent does.
    pub async fn guest_file(
        &self,
        node: &NodeName,
        vmid: VmId,
        path: &str,
    ) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Answer {
            content: String,
        }

        let call = on_vm(Route::AgentFile, node, vmid).params(&Params::new().with("file", path));
        self.send(call).await.map(|answer: Answer| answer.content)
    }

    /// The guest's host name, through its agent.
    pub async fn guest_host_name(&self, node: &NodeName, vmid: VmId) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Answer {
            result: Host,
        }
        #[derive(Deserialize)]
        struct Host {
            #[serde(rename = "host-name")]
            name: String,
        }

        let call = on_vm(Route::AgentHostName, node, vmid);
        self.send(call).await.map(|answer: Answer| answer.result.name)
    }

    /// Asks the guest agent. A silent agent blocks one of the node's three API workers for 3 s.
    pub async fn guest_interfaces(
        &self,
        node: &NodeName,
        vmid: VmId,
    ) -> Result<Vec<GuestInterface>, Error> {
        #[derive(Deserialize)]
        struct Answer {
            result: Vec<Interface>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "kebab-case")]
        struct Interface {
            hardware_address: String,
            ip_addresses: Vec<Address>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "kebab-case")]
        struct Address {
            ip_address: String,
            prefix: Option<u8>,
        }

        let answer: Answer = self.send(on_vm(Route::AgentInterfaces, node, vmid)).await?;
        let interfaces = answer.result.into_iter().map(|interface| GuestInterface {
            mac: interface.hardware_address.parse().ok(),
            addresses: interface
                .ip_addresses
                .iter()
                .filter_map(|a| Some((a.ip_address.parse().ok()?, a.prefix)))
                .collect(),
        });
        Ok(interfaces.collect())
    }
}
