//! Templates as people build them.

use std::time::Duration;

use capve_e2e::proxmox::{Proxmox, TEMPLATE_POOL};
use serde_json::{Value, json};

use super::merge;

pub const NAME: &str = "ubuntu-2404-kube-v1.36.3";

/// Has much that no machine should inherit, and its boot disk on `virtio0` behind another on `scsi0`.
pub async fn build(proxmox: &Proxmox, node: &str, vmid: u32, storage: &str, changes: Value) {
    let mut config = json!({
        "vmid": vmid, "name": NAME, "tags": "k8s;v1.36.3", "description": "capve-owner: K/of/old",
        "virtio0": format!("{storage}:20,cache=unsafe"), "scsi0": format!("{storage}:1"),
        "ide2": format!("{storage}:cloudinit"), "tpmstate0": format!("{storage}:1"), "boot": "order=ide2;virtio0",
        "net0": "virtio,bridge=vmbr0,tag=7", "net1": "e1000,bridge=vmbr0", "ipconfig0": "ip=192.0.2.99/24",
        "ciuser": "builder", "cipassword": "secret", "protection": 1, "onboot": 1, "cores": 16, "balloon": 512,
        "memory": 65536, "cpu": "host", "scsihw": "lsi", "smbios1": "serial=shared", "machine": "q35",
    });
    if proxmox.pool.is_some() {
        config["pool"] = json!(TEMPLATE_POOL);
    }
    merge(&mut config, changes);
    proxmox.admin(&format!("POST /nodes/{node}/qemu"), config).await.unwrap();
    proxmox.admin(&format!("POST /nodes/{node}/qemu/{vmid}/template"), json!({})).await.unwrap();
}

/// Until then Proxmox lists a new template with no name.
pub async fn until_sampled() {
    tokio::time::sleep(Duration::from_secs(21)).await;
}

/// A spec's fields for the template of that name.
pub fn by_name(mode: &str) -> Value {
    json!({"image": {"template": {"name": NAME}, "cloneMode": mode}})
}
