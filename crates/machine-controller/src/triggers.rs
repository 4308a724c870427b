//! Which machines a change to another object concerns.

use std::sync::Arc;

use capve_api::{ProxmoxCluster, ProxmoxMachine, capi::Cluster, keys};
use capve_controller::{Change, Context, Object, credentials, owner_name};
use futures::{Stream, StreamExt, stream};
use kube::{Resource, ResourceExt, runtime::reflector::ObjectRef};

type Machines = Vec<ObjectRef<ProxmoxMachine>>;

pub fn from_relatives(
    context: &Arc<Context>,
) -> impl Stream<Item = ObjectRef<ProxmoxMachine>> + Send + use<> {
    let by_machine = mapped(context, context.machines.changes(), |_, change| {
        let reference = &change.object.spec.infrastructure_ref;
        let concerned = reference.kind == ProxmoxMachine::kind(&())
            && change.touches(|machine| (&machine.spec, &machine.status));
        Vec::from_iter(
            concerned
                .then(|| ObjectRef::new(&reference.name).within(change.object.namespace_name())),
        )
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
        let users = context.proxmox_clusters.store.state_filter(|user| {
            credentials::target(user.namespace_name(), &user.spec.site.server_ref.secret_ref)
                == secret
        });
        users.iter().flat_map(|user| of_proxmox_cluster(context, user)).collect()
    });
    let by_instance_type = mapped(context, context.instance_types.changes(), |context, change| {
        let users = context.proxmox_machines.store.state_filter(|machine| {
            machine.namespace_name() == change.object.namespace_name()
                && machine.spec.instance_type == change.object.metadata.name
        });
        users.iter().map(|machine| ObjectRef::from_obj(&**machine)).collect()
    });
    stream::select_all([by_instance_type, by_machine, by_cluster, by_proxmox_cluster, by_secret])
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
    let members = context.proxmox_machines.store.state_filter(|machine| {
        machine.namespace_name() == namespace
            && machine.labels().get(keys::capi::CLUSTER_NAME).is_some_and(|label| label == name)
    });
    members.iter().map(|machine| ObjectRef::from_obj(&**machine)).collect()
}
