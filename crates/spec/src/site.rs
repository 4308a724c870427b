//! Reads the site fields of a spec.

use capve_api::site::{BootstrapDelivery, SiteSpec};
use capve_proxmox::{ByteSize, StorageId};
use capve_scheduler::{Limits, StorageRequest, VmIdRange};
use capve_vm::Concurrency;

use crate::{
    SpecError,
    fields::{given, parse},
};

/// The storage for snippets, and the directory to make it in. `None` if the site uses none.
pub fn snippet_storage(spec: &SiteSpec) -> Result<Option<(StorageId, String)>, SpecError> {
    let uses_snippets = spec.bootstrap_delivery == Some(BootstrapDelivery::Snippets);
    let Some(storage) = spec.storage.as_ref().filter(|_| uses_snippets) else { return Ok(None) };
    let with_path = |id: StorageId| {
        let path = given(&storage.path).map_or(format!("/var/lib/vz/{id}"), String::from);
        (id, path)
    };
    Ok(parse("storage.name", given(&storage.name))?.map(with_path))
}

pub fn storages(spec: &SiteSpec) -> Result<StorageRequest, SpecError> {
    let snippets = snippet_storage(spec)?.map(|(id, _)| id);
    Ok(StorageRequest {
        disk: parse("diskStorage", given(&spec.disk_storage))?,
        image: parse("imageStorage", given(&spec.image_storage))?,
        snippets: snippets.is_some(),
        seed: snippets.or(parse("seedStorage", given(&spec.seed_storage))?),
        ..StorageRequest::default()
    })
}

pub fn limits(spec: &SiteSpec) -> Limits {
    let own = spec.scheduling.clone().unwrap_or_default();
    let default = Limits::default();
    Limits {
        cpu_overcommit: own.cpu_overcommit.unwrap_or(default.cpu_overcommit),
        memory_overcommit: own.memory_overcommit.unwrap_or(default.memory_overcommit),
        reserved_memory: ByteSize(u64::from(own.reserved_memory.unwrap_or(0)) << 20),
        storage_overcommit: own.storage_overcommit.unwrap_or(default.storage_overcommit),
    }
}

pub fn concurrency(spec: &SiteSpec) -> Concurrency {
    let own = spec.storage_concurrency.clone().unwrap_or_default();
    let default = Concurrency::default();
    Concurrency { min: own.min.unwrap_or(default.min), max: own.max.unwrap_or(default.max) }
}

pub fn vmid_range(spec: &SiteSpec) -> Result<Option<VmIdRange>, SpecError> {
    parse("scheduling.vmIDRange", spec.scheduling.as_ref().and_then(|own| given(&own.vm_id_range)))
}
