//! Which machines a change to another object concerns.

use std::sync::Arc;

use capve_api::{
    ProxmoxCluster, ProxmoxMachine,
    capi::{Cluster, Machine},
};
use capve_controller::{Context, builds, credentials, identity};
use capve_runtime::{Change, Object};
use capve_spec::fields::owner_name;
use futures::{Stream, StreamExt, stream};
use kube::{Resource, ResourceExt, runtime::reflector::ObjectRef};

type Machines = Vec<ObjectRef<ProxmoxMachine>>;

pub fn from_related_objects(
    context: &Arc<Context>,
) -> impl Stream<Item = ObjectRef<ProxmoxMachine>> + Send + use<> {
    let by_machine = mapped(context, context.machines.changes(), |_, change| {
        let has_changed = change.touches(|machine| {
            (&machine.spec, machine.status.as_ref().and_then(|status| status.node_ref.as_ref()))
        });
        of_machine(&change.object, has_changed)
    });
    let by_cluster = mapped(context, context.clusters.changes(), |context, change| {
        match change.touches(|cluster| (&cluster.spec, &cluster.status)) {
            true => of_cluster(context, change.object.namespace_name(), &change.object.name_any()),
            false => Vec::new(),
        }
    });
    let by_proxmox_cluster =
        mapped(context, context.proxmox_clusters.changes(), |context, change| {
            match change.touches(|cluster| (&cluster.spec, cluster.owner_references())) {
                true => of_proxmox_cluster(context, &change.object),
                false => Vec::new(),
            }
        });
    let by_secret = mapped(context, context.secrets.changes(), |context, change| {
        let secret = ObjectRef::from_obj(&*change.object);
        let users = context
            .proxmox_clusters
            .store
            .state_filter(|user| credentials::targets(user).contains(&secret));
        users.iter().flat_map(|user| of_proxmox_cluster(context, user)).collect()
    });
    let by_instance_type = context
        .proxmox_machines
        .concerned_by(&context.instance_types, |change, machine| {
            machine.namespace_name() == change.object.namespace_name()
                && machine.spec.instance_type == change.object.metadata.name
        })
        .boxed();
    let by_identity = identity::concerned_users(context, &context.proxmox_clusters).flat_map({
        let context = context.clone();
        move |cluster| stream::iter(of_proxmox_cluster(&context, &cluster))
    });
    let by_builder = context.proxmox_machines.concerned_by(&context.vms, |change, machine| {
        machine.spec.image.preparation.is_some()
            && machine.status.as_ref().is_none_or(|status| status.initialization.is_none())
            && builds::concerns(change, machine)
    });
    stream::select_all([
        by_builder.boxed(),
        by_instance_type,
        by_machine,
        by_cluster,
        by_proxmox_cluster,
        by_secret,
        by_identity.boxed(),
    ])
}

/// The machines whose Machine has become outdated, or is no longer.
pub fn outdated(
    context: &Arc<Context>,
) -> impl Stream<Item = ObjectRef<ProxmoxMachine>> + Send + use<> {
    mapped(context, context.machines.changes(), |_, change| {
        let is_outdated =
            |machine: &Machine| machine.status.as_ref().is_some_and(|it| it.is_outdated);
        let was = change.before.as_deref().is_some_and(is_outdated);
        of_machine(&change.object, was != is_outdated(&change.object))
    })
}

fn of_machine(machine: &Machine, is_concerned: bool) -> Machines {
    let reference = &machine.spec.infrastructure_ref;
    let is_ours = is_concerned && reference.kind == ProxmoxMachine::kind(&());
    Vec::from_iter(
        is_ours.then(|| ObjectRef::new(&reference.name).within(machine.namespace_name())),
    )
}

fn mapped<K: Object>(
    context: &Arc<Context>,
    changes: impl Stream<Item = Change<K>> + Send + 'static,
    concerned: fn(&Context, Change<K>) -> Machines,
) -> stream::BoxStream<'static, ObjectRef<ProxmoxMachine>> {
    let context = context.clone();
    changes.flat_map(move |change| stream::iter(concerned(&context, change))).boxed()
}

fn of_proxmox_cluster(context: &Context, cluster: &ProxmoxCluster) -> Machines {
    owner_name::<Cluster>(cluster)
        .map(|name| of_cluster(context, cluster.namespace_name(), name))
        .unwrap_or_default()
}

fn of_cluster(context: &Context, namespace: &str, name: &str) -> Machines {
    let members = context.proxmox_machines.of_cluster(namespace, name);
    members.iter().map(|machine| ObjectRef::from_obj(&**machine)).collect()
}
