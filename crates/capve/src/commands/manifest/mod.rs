//! Reads clusters and ProxmoxVMs from the YAML that would be applied.

mod addresses;
mod go_template;
mod guest_settings;
pub mod objects;
pub mod schema;
pub mod topology;

use std::{path::Path, time::UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use capve_api::{
    ProxmoxCluster, ProxmoxInstanceType, ProxmoxMachine, ProxmoxMachineTemplate, ProxmoxVM, keys,
    site::ServerRef, vm::NamedSite,
};
use capve_controller::claim;
use capve_preflight::{MachineSet, Needs};
use capve_spec::{Bounds, CommonSpec, ResolvedFailureDomain, SpecContext, SpecError};
use capve_vm::{NewVm, Owner};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;
use serde_json::Value;

use self::{
    addresses::Pools,
    objects::{name, objects_of, of_kind},
};
use crate::files;

/// Where Cluster API's kinds and the control plane providers name a machine template.
pub const TEMPLATE_REFERENCES: [&str; 4] = [
    "/spec/template/spec/infrastructureRef",
    "/spec/machineTemplate/spec/infrastructureRef",
    "/spec/machineTemplate/infrastructureRef",
    "/spec/infrastructureTemplate",
];
/// Bounds the time that a mistyped number can cost.
const REPLICA_LIMIT: u32 = 10_000;

pub struct Manifest {
    /// A cluster's come first, and of those the one for the machines that are in no failure domain.
    pub parts: Vec<Part>,
    /// The ProxmoxVMs that would be made.
    pub vms: Vec<ListedVm>,
}

/// A ProxmoxVM, which has a set in the part of each of its sites.
pub struct ListedVm {
    pub owner: Owner,
    /// For each site, the index of its part and that of the set in it.
    pub sets: Vec<(usize, usize)>,
}

/// What goes to one failure domain, or to one site of ProxmoxVMs.
pub struct Part {
    pub domain: ResolvedFailureDomain,
    /// Its Proxmox, or `None` if that is in an identity that the file lacks.
    pub server: Option<ServerRef>,
    /// The bounds of its identity, if that is in the file.
    bounds: Option<Bounds>,
    /// Its credentials, if they are in the file.
    pub secret: Option<Secret>,
    pub needs: Needs,
}

impl Manifest {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&files::read_text(path)?)
            .with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(yaml: &str) -> Result<Self> {
        ensure!(
            !yaml.contains("${CLUSTER_NAME}"),
            "it is a template; fill it in with `clusterctl generate cluster --from`"
        );
        Self::of_objects(objects::parse(yaml)?)
    }

    pub fn of_objects(mut objects: Vec<Value>) -> Result<Self> {
        topology::expand(&mut objects)?;
        let mut pools = Pools::read(&objects)?;
        let mut manifest = Self { parts: Vec::new(), vms: Vec::new() };
        let clusters = of_kind::<ProxmoxCluster>(&objects)?;
        for cluster in &clusters {
            let name = cluster.name_any();
            let is_it = |other: &&ProxmoxCluster| {
                other.name_any() == name && other.namespace() == cluster.namespace()
            };
            ensure!(
                clusters.iter().filter(is_it).count() == 1,
                "it has ProxmoxCluster {name} twice"
            );
            if clusters.len() == 1 {
                manifest.parts = parts_of(&objects, cluster, &mut pools)?;
                continue;
            }
            for mut part in parts_of(&objects_of(&objects, cluster)?, cluster, &mut pools)? {
                // The output names a part by its domain.
                part.domain.name = match part.domain.name {
                    Some(domain) => Some(format!("{name}/{domain}")),
                    None => Some(name.clone()),
                };
                manifest.parts.push(part);
            }
        }
        for vm in of_kind::<ProxmoxVM>(&objects)? {
            pools.take_for(&CommonSpec::of_vm(&vm.spec), 1);
            manifest
                .add_vm(&objects, &vm)
                .with_context(|| format!("ProxmoxVM {}", vm.name_any()))?;
        }
        ensure!(
            !manifest.parts.is_empty(),
            "it has no ProxmoxCluster and no ProxmoxVM; give what `clusterctl generate cluster` prints"
        );
        pools.check_room()?;
        guest_settings::check(&objects)?;
        Ok(manifest)
    }

    fn add_vm(&mut self, objects: &[Value], vm: &ProxmoxVM) -> Result<()> {
        ensure!(
            !vm.spec.sites.is_empty(),
            "it has no sites; name the Proxmox cluster to make it on"
        );
        capve_spec::vm::vm_spec(vm)?;
        CommonSpec::of_vm(&vm.spec).network(&Default::default())?;
        let context =
            SpecContext { now: UNIX_EPOCH.elapsed()?.as_secs(), ..SpecContext::default() };
        let mut sets = Vec::new();
        for entry in &vm.spec.sites {
            let part = self.part_for(objects, entry)?;
            if vm.spec.adopt.is_none() {
                let new_vm =
                    self.parts[part].confine(capve_spec::vm::new_vm(vm, &entry.site, context)?)?;
                let sets_there = &mut self.parts[part].needs.sets;
                sets.push((part, sets_there.len()));
                sets_there.push(MachineSet::of_vm(vm.name_any(), new_vm));
            }
        }
        if !sets.is_empty() {
            self.vms.push(ListedVm { owner: claim::owner(vm), sets });
        }
        Ok(())
    }

    /// The index of the part for the site `entry`, which is added if it is new.
    fn part_for(&mut self, objects: &[Value], entry: &NamedSite) -> Result<usize> {
        let domain = ResolvedFailureDomain {
            name: Some(entry.name.clone()),
            site: entry.site.clone(),
            ..ResolvedFailureDomain::default()
        };
        let is_it = |part: &Part| part.domain == domain;
        if let Some(index) = self.parts.iter().position(is_it) {
            return Ok(index);
        }
        self.parts.push(Part::new(objects, domain)?);
        Ok(self.parts.len() - 1)
    }
}

impl Part {
    fn new(objects: &[Value], domain: ResolvedFailureDomain) -> Result<Self> {
        let mut needs = Needs::new(&domain)?;
        let identity = objects::identity_of(objects, &domain.site)?;
        let bounds = identity.as_ref().map(Bounds::of);
        if let Some(bounds) = &bounds {
            bounds.check_domain(&domain)?;
            needs = needs.within(bounds);
        }
        let server = match domain.site.identity_ref {
            Some(_) => identity.map(|identity| identity.spec.server_ref),
            None => Some(domain.site.server_ref.clone()),
        };
        let secret = server.as_ref().map(|server| secret(objects, server)).transpose()?.flatten();
        Ok(Self { domain, server, bounds, secret, needs })
    }

    /// `new_vm` as the part's identity would have it.
    fn confine(&self, mut new_vm: NewVm) -> Result<NewVm, SpecError> {
        if let Some(bounds) = &self.bounds {
            bounds.confine_new_vm(&mut new_vm)?;
        }
        Ok(new_vm)
    }
}

fn parts_of(objects: &[Value], cluster: &ProxmoxCluster, pools: &mut Pools) -> Result<Vec<Part>> {
    if let Some(pool) = &cluster.spec.control_plane_endpoint_from_pool {
        pools.take(pool, 1);
    }
    let mut parts = Vec::new();
    for domain in ResolvedFailureDomain::all(cluster) {
        parts.push(Part::new(objects, domain)?);
    }
    add_machines(objects, cluster, &mut parts, pools)?;
    Ok(parts)
}

/// As the API server would store it. No error quotes it.
fn secret(objects: &[Value], server: &ServerRef) -> Result<Option<Secret>> {
    let wanted = &server.secret_ref.name;
    let found = objects.iter().find(|object| object["kind"] == "Secret" && name(object) == wanted);
    let Some(mut found) = found.cloned() else { return Ok(None) };
    for part in ["data", "stringData"] {
        if let Some(values) = found[part].as_object_mut() {
            values.retain(|_, value| !value.is_null());
        }
    }
    let mut secret: Secret = serde_path_to_error::deserialize(found).map_err(|error| {
        anyhow!("Secret {wanted}: {} is not text, or under data not base64", error.path())
    })?;
    let texts = secret.string_data.take().into_iter().flatten();
    secret
        .data
        .get_or_insert_default()
        .extend(texts.map(|(key, text)| (key, ByteString(text.into()))));
    Ok(Some(secret))
}

fn add_machines(
    objects: &[Value],
    cluster: &ProxmoxCluster,
    parts: &mut [Part],
    pools: &mut Pools,
) -> Result<()> {
    let templates = of_kind::<ProxmoxMachineTemplate>(objects)?;
    let instance_types = of_kind::<ProxmoxInstanceType>(objects)?;
    let now = UNIX_EPOCH.elapsed()?.as_secs();
    let mut add = |name: &str, replicas, machine: &ProxmoxMachine, owner: &Value| {
        let machine = &mut machine.clone();
        machine.metadata.namespace = cluster.namespace();
        let instance_type = machine.spec.instance_type.as_ref().map(|wanted| {
            let found = instance_types.iter().find(|known| known.name_any() == *wanted);
            found.with_context(|| format!("it lacks the ProxmoxInstanceType {wanted} of {name}"))
        });
        let versions = ["/spec/version", "/spec/template/spec/version"];
        let spec_context = SpecContext {
            instance_type: instance_type.transpose()?,
            kubernetes_version: versions.iter().find_map(|path| owner.pointer(path)?.as_str()),
            now,
            ..SpecContext::default()
        };
        let named = |error: SpecError| anyhow!("{name}: {error}");
        for (domain, replicas) in shares(cluster, owner, replicas).map_err(named)? {
            let common = CommonSpec::of_machine(&machine.spec).in_domain(&domain.network);
            pools.take_for(&common, replicas);
            let part = parts.iter().position(|part| part.domain.name == domain.name).unwrap_or(0);
            let set = capve_spec::machine::new_vm(machine, &domain, spec_context)
                .and_then(|new_vm| parts[part].confine(new_vm))
                .and_then(|new_vm| {
                    MachineSet::new(name.to_owned(), replicas, machine, &domain, new_vm)
                });
            parts[part].needs.sets.push(set.map_err(named)?);
        }
        anyhow::Ok(())
    };

    let mut owners: Vec<_> = (objects.iter())
        .filter_map(|object| {
            let mut references = TEMPLATE_REFERENCES.iter().filter_map(|path| object.pointer(path));
            Some((object, references.find(|to| to["kind"] == "ProxmoxMachineTemplate")?))
        })
        .collect();
    owners.sort_by_key(|(owner, _)| owner["spec"]["template"].is_object());
    for (owner, reference) in owners {
        let owner_name = name(owner);
        let wanted = &reference["name"];
        let template = (templates.iter().find(|template| *wanted == template.name_any()))
            .with_context(|| {
                format!("it lacks the ProxmoxMachineTemplate {wanted} of {owner_name}")
            })?;
        let replicas: Option<u32> = serde_json::from_value(owner["spec"]["replicas"].clone())
            .ok()
            .filter(|replicas: &Option<u32>| replicas.is_none_or(|count| count <= REPLICA_LIMIT))
            .with_context(|| {
                format!("{owner_name}: replicas is not a number up to {REPLICA_LIMIT}")
            })?;
        add(owner_name, replicas.unwrap_or(1), &machine_of(owner, template), owner)?;
    }
    for machine in of_kind::<ProxmoxMachine>(objects)? {
        let owns_it = |other: &&Value| {
            other["kind"] == "Machine"
                && other["spec"]["infrastructureRef"]["name"] == machine.name_any()
        };
        add(
            &machine.name_any(),
            1,
            &machine,
            objects.iter().find(owns_it).unwrap_or(&Value::Null),
        )?;
    }
    Ok(())
}

/// How many of `owner`'s machines go to each failure domain. A control plane takes them in turn.
fn shares(
    cluster: &ProxmoxCluster,
    owner: &Value,
    replicas: u32,
) -> Result<Vec<(ResolvedFailureDomain, u32)>, SpecError> {
    let mut domains = ResolvedFailureDomain::all(cluster);
    let is_control_plane =
        owner["kind"].as_str().is_some_and(|kind| kind.ends_with("ControlPlane"));
    domains.retain(|domain| is_control_plane && domain.control_plane);
    if domains.is_empty() {
        let paths = ["/spec/failureDomain", "/spec/template/spec/failureDomain"];
        let name = paths.iter().find_map(|path| owner.pointer(path)?.as_str());
        domains.push(ResolvedFailureDomain::find(cluster, name.filter(|name| !name.is_empty()))?);
    }
    let count = domains.len() as u32;
    let shares = (0..).map(|turn| (replicas + count - 1 - turn) / count);
    Ok(domains.into_iter().zip(shares).collect())
}

/// The ProxmoxMachine that Cluster API would make from `template` for `owner`.
fn machine_of(owner: &Value, template: &ProxmoxMachineTemplate) -> ProxmoxMachine {
    let template = template.spec.template.clone();
    let mut machine = ProxmoxMachine::new(name(owner), template.spec);
    machine.metadata.annotations = template.metadata.and_then(|metadata| metadata.annotations);
    for part in ["template", "machineTemplate"] {
        let inherited =
            owner["spec"][part]["metadata"]["annotations"].as_object().into_iter().flatten();
        let texts =
            inherited.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())));
        machine.annotations_mut().extend(texts);
    }
    // Any labels do that put the machines of one owner, and no others, in one group.
    for label in [keys::capi::CLUSTER_NAME, keys::capi::DEPLOYMENT_NAME] {
        machine.labels_mut().insert(label.to_owned(), name(owner).to_owned());
    }
    machine
}
