//! Holds a VM to what its identity allows.

use std::fmt::Display;

use capve_api::{
    ProxmoxClusterIdentity,
    identity::{self, AllowedImages, AllowedNetwork, Quota},
    image,
};
use capve_proxmox::{ByteSize, VolumeId};
use capve_scheduler::{Constraints, NodeList, StorageRequest, VmIdRange};
use capve_vm::{
    Claim, Goal, HaSpec, Image, NewVm, OtherTags, Source, TemplateSelector, Usage, VmSpec,
};
use kube::ResourceExt;
use url::Url;

use crate::{ResolvedFailureDomain, SpecError, fields::parse, site};

/// The bounds and the quota of one identity.
#[derive(Clone, Debug)]
pub struct Bounds {
    identity: String,
    allowed: identity::Bounds,
    quota: Option<Quota>,
}

impl Bounds {
    pub fn of(identity: &ProxmoxClusterIdentity) -> Self {
        Self {
            identity: identity.name_any(),
            allowed: identity.spec.bounds.clone().unwrap_or_default(),
            quota: identity.spec.quota.clone(),
        }
    }

    pub fn may_adopt(&self) -> bool {
        self.allowed.allow_adoption == Some(true)
    }

    pub fn pool(&self) -> Option<&String> {
        self.allowed.pool.as_ref()
    }

    pub fn nodes(&self) -> Option<NodeList> {
        let title = format!("the nodes of ProxmoxClusterIdentity {}", self.identity);
        Some(NodeList::new(title, self.allowed.nodes.as_ref()?))
    }

    /// The limit on the VMs of each namespace.
    pub fn quota(&self) -> Result<Option<Usage>, SpecError> {
        let Some(quota) = &self.quota else { return Ok(None) };
        let none = Usage::UNLIMITED;
        Ok(Some(Usage {
            vms: quota.vms.map_or(none.vms, u64::from),
            cpus: quota.cpus.map_or(none.cpus, u64::from),
            memory: quota.memory.map_or(none.memory, ByteSize::mib),
            disk: parse(&self.field("quota.disk"), quota.disk.as_deref())?.unwrap_or(none.disk),
        }))
    }

    /// Narrows the choices that `goal` leaves open, and checks all that it names. What counts only
    /// for a new VM is not held against one that exists.
    pub fn confine(&self, goal: &mut Goal) -> Result<(), SpecError> {
        match goal {
            Goal::Provision(new_vm) => self.confine_new_vm(new_vm),
            Goal::Maintain { ha, spec, .. } => {
                self.confine_ha(ha.as_deref_mut());
                spec.as_deref().map_or(Ok(()), |spec| self.check_spec(spec))
            }
            Goal::Delete(_) => Ok(()),
        }
    }

    pub fn confine_new_vm(&self, new_vm: &mut NewVm) -> Result<(), SpecError> {
        let named = new_vm.clone();
        let request = &mut new_vm.request;
        request.constraints.node_lists.extend(self.nodes());
        request.constraints.allowed_vmids = self.vmids()?;
        request.storages.allowed_for_disks = (self.allowed.storages.as_ref())
            .map(|names| names.iter().flat_map(|name| name.parse()).collect());
        new_vm.pool = new_vm.pool.take().or(self.pool().cloned());
        self.confine_ha(new_vm.ha.as_mut());

        self.check_source(&named.source)?;
        self.check_ha(named.ha.as_ref())?;
        self.check_pool(named.pool.as_ref())?;
        self.check_constraints(&named.request.constraints)?;
        self.check_storages(&named.request.storages)?;
        self.check_spec(&named.spec)
    }

    /// Checks what a cluster or one of its failure domains names for all its machines.
    pub fn check_domain(&self, domain: &ResolvedFailureDomain) -> Result<(), SpecError> {
        self.check_pool(domain.site.pool.as_ref())?;
        self.check_storages(&site::storages(&domain.site)?)?;
        self.check_constraints(&Constraints {
            node_lists: Vec::from_iter(domain.nodes.clone()),
            vmid_range: site::vmid_range(&domain.site)?,
            ..Constraints::default()
        })?;
        match &domain.network.bridge {
            Some(bridge) => self.check_network(bridge, domain.network.vlan),
            None => Ok(()),
        }
    }

    /// An administrator's HA group could take a VM to any node.
    pub fn check_ha(&self, ha: Option<&HaSpec>) -> Result<(), SpecError> {
        match ha.and_then(|ha| ha.group.as_ref()) {
            Some(group) if self.allowed.nodes.is_some() => Err(self.refusal(
                format_args!("the HA group {group}, as it sets the nodes itself"),
                "remove highAvailability.group",
            )),
            _ => Ok(()),
        }
    }

    fn confine_ha(&self, ha: Option<&mut HaSpec>) {
        if let Some(ha) = ha {
            ha.allowed_nodes = self.nodes().map(|list| list.nodes);
        }
    }

    fn vmids(&self) -> Result<Option<VmIdRange>, SpecError> {
        parse(&self.field("bounds.vmIDRange"), self.allowed.vm_id_range.as_deref())
    }

    fn check_pool(&self, pool: Option<&String>) -> Result<(), SpecError> {
        match pool.zip(self.pool()) {
            Some((named, allowed)) if named != allowed => {
                Err(self.not_among(format_args!("the pool {named}"), [allowed]))
            }
            _ => Ok(()),
        }
    }

    fn check_constraints(&self, constraints: &Constraints) -> Result<(), SpecError> {
        let listed = constraints.node_lists.iter().flat_map(|list| &list.nodes);
        for node in constraints.node.iter().chain(listed) {
            self.check_listed("node", node.as_str(), &self.allowed.nodes)?;
        }
        let Some(allowed) = self.vmids()? else { return Ok(()) };
        match (constraints.vmid, constraints.vmid_range) {
            (Some(vmid), _) if !allowed.contains(vmid) => {
                Err(self.not_among(format_args!("the VMID {vmid}"), [allowed]))
            }
            (None, Some(range))
                if !(allowed.contains(range.first) && allowed.contains(range.last)) =>
            {
                Err(self.not_among(format_args!("the VMIDs {range}"), [allowed]))
            }
            _ => Ok(()),
        }
    }

    fn check_storages(&self, request: &StorageRequest) -> Result<(), SpecError> {
        for storage in [&request.disk, &request.image, &request.seed].into_iter().flatten() {
            self.check_listed("storage", storage.as_str(), &self.allowed.storages)?;
        }
        Ok(())
    }

    /// Checks what can be changed on a VM that exists.
    fn check_spec(&self, spec: &VmSpec) -> Result<(), SpecError> {
        for disk in spec.disks() {
            if let Some(storage) = &disk.storage {
                self.check_listed("storage", storage.as_str(), &self.allowed.storages)?;
            }
            let forbids_keep = |it: &Quota| it.disk.is_some() && it.allow_kept_disks != Some(true);
            if disk.keep && self.quota.as_ref().is_some_and(forbids_keep) {
                let what = format_args!("keeping the disk {}", disk.name);
                return Err(self.needs_flag(what, "quota.allowKeptDisks"));
            }
        }
        for nic in &spec.nics {
            // The NIC of an adopted VM would stay on a bridge that is not known here.
            if spec.is_adopted
                && self.allowed.networks.is_some()
                && nic.stated.get("bridge").is_none()
            {
                let what = format_args!("the NIC {} of an adopted VM with no bridge", nic.name);
                return Err(self.refusal(what, "state its bridge and its tag"));
            }
            let tag = nic.settings.get("tag").unwrap_or("0");
            let trunks = nic.settings.get("trunks").into_iter().flat_map(|list| list.split(';'));
            let vlans = trunks.chain([tag]).map(|vlan| vlan.parse().unwrap_or(u32::MAX));
            self.check_network(nic.settings.get("bridge").unwrap_or_default(), vlans)?;
        }
        spec.iso.as_ref().map_or(Ok(()), |iso| self.check_volume(iso))
    }

    fn check_network(
        &self,
        bridge: &str,
        vlans: impl IntoIterator<Item = u32>,
    ) -> Result<(), SpecError> {
        let Some(networks) = &self.allowed.networks else { return Ok(()) };
        let Some(network) = networks.iter().find(|network| network.bridge == bridge) else {
            let bridges = networks.iter().map(|network| &network.bridge);
            return Err(self.not_among(format_args!("the bridge {bridge}"), bridges));
        };
        let AllowedNetwork { vlans: Some(allowed), .. } = network else { return Ok(()) };
        match vlans.into_iter().find(|vlan| !allowed.contains(vlan)) {
            Some(0) => Err(self.not_among(format_args!("a NIC with no VLAN on {bridge}"), allowed)),
            Some(vlan) => Err(self.not_among(format_args!("VLAN {vlan} on {bridge}"), allowed)),
            None => Ok(()),
        }
    }

    fn check_source(&self, source: &Source) -> Result<(), SpecError> {
        let source = source.original();
        match (source, &self.allowed.images) {
            (Source::Volume(volume, _), _) => self.check_volume(volume),
            (Source::Template(original), _) if original.is_ordinary => {
                match self.allowed.allow_copies {
                    Some(true) => Ok(()),
                    _ => Err(self.needs_flag("copying a VM", "bounds.allowCopies")),
                }
            }
            (Source::Download(image), Some(AllowedImages { urls, .. }))
                if !urls.iter().flatten().any(|allowed| is_beneath(image, allowed)) =>
            {
                Err(self.not_among(format_args!("the image {source}"), urls.iter().flatten()))
            }
            (Source::Template(wanted), Some(AllowedImages { templates, .. })) => {
                let allowed = Vec::from_iter(templates.iter().flatten().map(selector));
                match allowed.iter().any(|allowed| states_all_of(wanted, allowed)) {
                    true => Ok(()),
                    false => Err(self.not_among(source, allowed)),
                }
            }
            _ => Ok(()),
        }
    }

    fn check_volume(&self, volume: &VolumeId) -> Result<(), SpecError> {
        if Claim::uuid_of_seed(volume).is_some() {
            return Err(self.refusal(format_args!("{volume}, which is a VM's seed"), "remove it"));
        }
        let Some(images) = &self.allowed.images else { return Ok(()) };
        let allowed = images.volumes.iter().flatten();
        match allowed.clone().any(|start| volume.to_string().starts_with(start)) {
            true => Ok(()),
            false => Err(self.not_among(format_args!("the volume {volume}"), allowed)),
        }
    }

    fn check_listed(
        &self,
        kind: &str,
        name: &str,
        allowed: &Option<Vec<String>>,
    ) -> Result<(), SpecError> {
        match allowed {
            Some(allowed) if allowed.iter().all(|other| other != name) => {
                Err(self.not_among(format_args!("the {kind} {name}"), allowed))
            }
            _ => Ok(()),
        }
    }

    fn field(&self, name: &str) -> String {
        format!("{name} of ProxmoxClusterIdentity {}", self.identity)
    }

    /// The users of an identity may be unable to read it, so the error tells what it allows.
    fn not_among(
        &self,
        what: impl Display,
        allowed: impl IntoIterator<Item = impl Display>,
    ) -> SpecError {
        let allowed = Vec::from_iter(allowed.into_iter().map(|item| item.to_string()));
        match allowed.is_empty() {
            true => self.refusal(what, "it allows none of that kind, so use another source"),
            false => self.refusal(what, format_args!("use {}", allowed.join(", or "))),
        }
    }

    fn needs_flag(&self, what: impl Display, flag: &str) -> SpecError {
        self.refusal(what, format_args!("do without it, or ask an administrator to set {flag}"))
    }

    fn refusal(&self, what: impl Display, remedy: impl Display) -> SpecError {
        let identity = &self.identity;
        SpecError::OutOfBounds(format!(
            "ProxmoxClusterIdentity {identity} does not allow {what}; {remedy}"
        ))
    }
}

/// Whether `image` is at the URL `allowed`, or in that folder.
fn is_beneath(image: &Image, allowed: &str) -> bool {
    let (Ok(url), Ok(allowed)) = (Url::parse(&image.url), Url::parse(allowed)) else {
        return false;
    };
    let Some(rest) = url.path().strip_prefix(allowed.path().trim_end_matches('/')) else {
        return false;
    };
    // Some servers take these for a way up, out of the folder.
    let may_escape = ["%2e", "%2f", "%5c", "/.."].iter().any(|it| rest.to_lowercase().contains(it));
    url.origin() == allowed.origin() && (rest.is_empty() || rest.starts_with('/')) && !may_escape
}

fn selector(template: &image::TemplateSelector) -> TemplateSelector {
    TemplateSelector {
        name: template.name.clone(),
        vmid: template.vm_id.and_then(|number| number.try_into().ok()),
        tags: template.tags.clone().unwrap_or_default(),
        other_tags: crate::source::other_tags(template),
        is_ordinary: false,
    }
}

/// Whether every template that `wanted` matches is also one that `allowed` matches.
fn states_all_of(wanted: &TemplateSelector, allowed: &TemplateSelector) -> bool {
    let has_tag = |tag: &String| wanted.tags.iter().any(|own| own.eq_ignore_ascii_case(tag));
    (allowed.name.is_none() || allowed.name == wanted.name)
        && (allowed.vmid.is_none() || allowed.vmid == wanted.vmid)
        && allowed.tags.iter().all(has_tag)
        && (allowed.other_tags == OtherTags::Any
            || (allowed.other_tags, allowed.tags.len()) == (wanted.other_tags, wanted.tags.len()))
}

#[cfg(test)]
mod tests;
