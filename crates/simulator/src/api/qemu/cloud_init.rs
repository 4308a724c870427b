//! Proxmox's own cloud-init drive (`PVE::QemuServer::Cloudinit`).

use std::io::Cursor;

use bytes::Bytes;
use hadris_iso::{
    read::PathSeparator,
    write::{
        InputEntry, InputTree, IsoImageWriter,
        options::{CreationFeatures, IsoFormatOptions},
    },
};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::{Call, disks};
use crate::{
    backend::DiskSource,
    error::{Result, die},
    model::{
        property,
        storage::{Storages, Volume, content_of, storage_of},
        vm::{Config, Drive},
    },
};

pub const SIZE: u64 = 4 << 20;
const SNIPPET_LIMIT: usize = 1 << 20;

/// Makes `owner`'s volume on the drive's storage, and returns the drive's config value.
pub async fn allocate(
    call: &Call,
    mut drive: Drive,
    owner: u32,
    made: &mut Vec<String>,
) -> Result<String> {
    let storage =
        call.state().storages.definition(storage_of(drive.volid().unwrap_or_default()))?;
    let name = match storage.kind.holds_files() {
        true => format!("{owner}/vm-{owner}-cloudinit.qcow2"),
        false => format!("vm-{owner}-cloudinit"),
    };
    let _lock = call.simulator.locks.storage(call.node(), &storage).await?;
    sleep(call.timing().allocate).await;
    let (volid, id, _) =
        call.state().storages.allocate_named(call.node(), &storage, owner, SIZE, &name);
    let event = disks::event(call, &volid);
    call.state().disks.record(id, event, &DiskSource::Blank);
    made.push(volid.clone());
    drive.0.extend([("file".to_owned(), volid), ("media".to_owned(), "cdrom".to_owned())]);
    Ok(property::print(drive.0, "file"))
}

/// What the drive holds after a start: each snippet replaces one of Proxmox's own documents (`generate_nocloud`).
pub fn generate(storages: &Storages, node: &str, config: &Config) -> Result<Bytes> {
    let named = property::read(config.get("cicustom").map_or("", String::as_str), "");
    let document = |key: &str, own: String| {
        named.get(key).map_or(Ok(own.into()), |volid| read_snippet(storages, node, volid))
    };
    let name = config.get("name").map_or("localhost", String::as_str);
    let user =
        document("user", format!("#cloud-config\nhostname: {name}\nmanage_etc_hosts: true\n"))?;
    let network = document("network", own_network(config))?;
    // As long as Proxmox's SHA-1, and like that it changes with either document.
    let id = hex::encode(&Sha256::digest([&user[..], &network[..]].concat())[..20]);
    let files = [
        ("meta-data", document("meta", format!("instance-id: {id}\n"))?),
        ("vendor-data", document("vendor", String::new())?),
        ("user-data", user),
        ("network-config", network),
    ];
    if files.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > 3 << 20 {
        die!("Cloud-Init sum of snippets too big (> 3 MiB)");
    }
    pack(files)
}

fn read_snippet(storages: &Storages, node: &str, volid: &str) -> Result<Bytes> {
    if content_of(volid) != "snippets" {
        die!("{volid} is not in the snippets directory");
    }
    match storages.get(node, volid)? {
        Volume::File(bytes) if bytes.len() <= SNIPPET_LIMIT => Ok(bytes),
        _ => die!("file '{volid}' too long - aborting"),
    }
}

/// Proxmox's own network config, which leaves out a NIC with no `ipconfig`.
fn own_network(config: &Config) -> String {
    let nics = config.keys().filter_map(|key| {
        let index = key.strip_prefix("ipconfig")?;
        let mac = property::read(config.get(&format!("net{index}"))?, "model").remove("macaddr")?;
        let (name, subnets) = (format!("eth{index}"), json!([{"type": "dhcp4"}]));
        Some(json!({"type": "physical", "name": name, "mac_address": mac.to_lowercase(), "subnets": subnets}))
    });
    json!({"version": 1, "config": Vec::from_iter(nics)}).to_string()
}

/// Packs the files at the start of the volume, as `genisoimage -J -R -V cidata` does.
fn pack(files: [(&str, Bytes); 4]) -> Result<Bytes> {
    let entries = files.map(|(name, bytes)| InputEntry::file(name, bytes.to_vec()));
    let options = IsoFormatOptions {
        volume_name: "cidata".to_owned(),
        features: CreationFeatures::extensions(),
        path_separator: PathSeparator::ForwardSlash,
        sector_size: 2048,
        strict_charset: false,
        application_id: Some("GENISOIMAGE".to_owned()),
        preparer_id: None,
        publisher_id: None,
        system_id: None,
        volume_set_id: None,
    };
    let (mut image, tree) =
        (Cursor::new(Vec::new()), InputTree::new(PathSeparator::ForwardSlash, entries.into()));
    IsoImageWriter::create(&mut image, tree, options).map_err(|error| error.to_string())?;
    let mut image = image.into_inner();
    image.resize(SIZE as usize, 0);
    Ok(image.into())
}
