//! The parts of the model that both kinds build in the same way.

use std::collections::BTreeMap;

use capve_api::{ProxmoxInstanceType, image::Image};
use capve_proxmox::Params;
use capve_scheduler::{CloneMode, Footprint, Request};
use capve_vm::{NewVm, Source, VmSpec};

use crate::{CommonSpec, ResolvedFailureDomain, SpecError, fields::parse, hardware, site, source};

/// What a new VM depends on, besides its object and its site.
#[derive(Clone, Copy, Default)]
pub struct SpecContext<'a> {
    /// The instance type that a machine names, if that exists.
    pub instance_type: Option<&'a ProxmoxInstanceType>,
    pub kubernetes_version: Option<&'a str>,
    pub installation: &'a str,
    /// The time, in seconds since 1970.
    pub now: u64,
    pub seed_digest: u64,
}

impl CommonSpec {
    /// The spec of a VM that has `settings`, and is set up once.
    pub(crate) fn vm_spec(
        &self,
        settings: Params,
        is_from_template: bool,
    ) -> Result<VmSpec, SpecError> {
        self.mounts()?;
        let mut spec = VmSpec {
            settings,
            data_disks: self.data_disks()?,
            nics: self.vm_nics(is_from_template)?,
            tpm: self.hardware.tpm,
            secure_boot: self.hardware.secure_boot,
            tags: self.tags(),
            description: self.options.description.clone(),
            ..VmSpec::new(self.root_disk()?)
        };
        if is_from_template {
            spec.inherited_keys = hardware::inherited_keys(&self.hardware, &self.options)?;
            spec.inherits_root_key =
                self.root_entry().is_none_or(|root| root.bus.is_none() && root.slot.is_none());
        }
        Ok(spec)
    }

    /// A VM with `spec` that is to be made in `domain`. With no `image`, its disk is never linked.
    pub(crate) fn new_vm(
        &self,
        spec: VmSpec,
        source: Source,
        image: Option<&Image>,
        annotations: &BTreeMap<String, String>,
        domain: &ResolvedFailureDomain,
        context: SpecContext,
    ) -> Result<NewVm, SpecError> {
        let mut storages = site::storages(&domain.site)?;
        let named = spec.root_disk.storage.clone().or(parse("storage", self.storage.as_deref())?);
        storages.disk = named.or(storages.disk);
        storages.disks = self.disk_requests()?;
        storages.fails_over = self.high_availability.is_some();
        storages.clone_mode = image.map_or(CloneMode::Full, source::clone_mode);
        let bridges = spec.nics.iter().filter_map(|nic| nic.settings.get("bridge"));
        let request = Request {
            arch: hardware::arch(&self.options),
            is_emulated: false,
            size: hardware::size(&self.hardware),
            devices: hardware::devices(&self.hardware),
            bridges: bridges.map(String::from).collect(),
            constraints: self.constraints(annotations, domain)?,
            affinity: self.affinity(),
            limits: site::limits(&domain.site),
            warm_nodes: Default::default(),
            avoided_nodes: Default::default(),
            storages,
        };
        Ok(NewVm {
            spec,
            request,
            source,
            installation: context.installation.to_owned(),
            own_tags: Vec::new(),
            pool: self.pool.clone().or(domain.site.pool.clone()),
            ha: self.ha_spec(domain),
            seed_digest: context.seed_digest,
        })
    }

    /// What the VM means to others once it is placed. It never fails, as the VM is there regardless.
    pub(crate) fn footprint(&self) -> Footprint {
        Footprint {
            size: hardware::size(&self.hardware),
            devices: hardware::devices(&self.hardware),
            disks: self.disk_requests().unwrap_or_default(),
            affinity: self.affinity(),
        }
    }
}
