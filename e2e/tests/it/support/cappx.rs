//! What CAPPX leaves in Proxmox and on its objects, as read from its source.

use capve_api::keys;
use capve_e2e::proxmox::Proxmox;
use capve_preflight::role::SnippetStorages;
use serde_json::{Value, json};

pub const STORAGE: &str = "cappx-dir";

/// Makes a protected, running VM on pve2, with its snippet. Returns what CAPPX then adds to the ProxmoxMachine.
pub async fn make_vm(proxmox: &Proxmox, name: &str, vmid: u32) -> Value {
    let storages = SnippetStorages::Named(vec![STORAGE.parse().unwrap()]);
    proxmox.change_role(|setup| setup.snippet_storages = storages).unwrap();
    let snippet = format!("{STORAGE}:snippets/{name}-user.yml");
    proxmox.simulator.set_file("pve2", &snippet, Some("#cloud-config\n".into()));
    let mut config = json!({
        "vmid": vmid, "name": name, "agent": "enabled=1", "boot": "order=scsi0", "protection": 1,
        "cicustom": format!("user={snippet}"), "ide2": "file=local-lvm:cloudinit,media=cdrom",
        "ipconfig0": "ip=dhcp", "net0": "model=virtio,bridge=vmbr0,firewall=1", "scsi0": "local-lvm:50",
        "scsihw": "virtio-scsi-pci", "serial0": "socket", "vga": "serial0",
    });
    if let Some(pool) = proxmox.pool {
        config["pool"] = json!(pool);
    }
    let path = format!("/nodes/pve2/qemu/{vmid}");
    proxmox.admin("POST /nodes/pve2/qemu", config).await.unwrap();
    proxmox.admin(&format!("POST {path}/status/start"), Value::Null).await.unwrap();
    let config = proxmox.admin(&format!("GET {path}/config"), Value::Null).await.unwrap();
    let provider_id = config["smbios1"].as_str().unwrap().replace("uuid=", "proxmox://");
    json!({
        "metadata": {"finalizers": [keys::MACHINE_FINALIZER]},
        "spec": {
            "providerID": provider_id, "vmID": vmid, "node": "pve2", "storage": "local-lvm",
            "options": {"protection": true},
        },
        "status": {"ready": true, "instanceStatus": "running", "config": config},
    })
}
