//! Collects the images that ProxmoxVMs no longer use. They may have no ProxmoxCluster to keep a ledger,
//! so each credentials Secret has one, for the VMs that name it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_api::{ProxmoxVM, keys, site::ServerRef};
use capve_controller::{
    Context, connection,
    credentials::{self, Login, Server},
    identity,
    images::{self, ImageCollector},
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Object, is_paused};
use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, runtime::reflector::ObjectRef};
use serde_json::json;

const INTERVAL: Duration = Duration::from_secs(60);

/// A credentials Secret, the ProxmoxVMs that may and do use it, and the servers that they use it for.
struct SecretUse {
    secret: Arc<Secret>,
    vms: Vec<Arc<ProxmoxVM>>,
    servers: Vec<ServerRef>,
}

/// Looks after the ledger of each Secret that is in use. It never ends.
pub async fn collect_unused(context: &Context) {
    let mut collectors: HashMap<ObjectRef<Secret>, ImageCollector> = HashMap::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let uses = secret_uses(context);
        collectors.retain(|name, _| uses.contains_key(name));
        for (name, secret_use) in uses {
            let collector = collectors.entry(name).or_default();
            if let Err(detail) = advance(context, collector, &secret_use).await {
                tracing::debug!(
                    error = detail.message,
                    "cannot look after the images of ProxmoxVMs"
                );
            }
        }
    }
}

fn secret_uses(context: &Context) -> HashMap<ObjectRef<Secret>, SecretUse> {
    let mut uses = HashMap::new();
    for vm in context.vms.store.state() {
        if is_paused(&*vm, None) || vm.is_moving() {
            continue;
        }
        for entry in &vm.spec.sites {
            let allowed = identity::check_access(context, vm.namespace_name(), &entry.site);
            let Ok(server) =
                allowed.and(Server::of_site(context, vm.namespace_name(), &entry.site))
            else {
                continue;
            };
            let name = server.secret_name();
            let secret = context.secrets.store.get(&name);
            let Some(secret) = secret.filter(|it| credentials::is_open_to(it, &server.namespace))
            else {
                continue;
            };
            let secret_use = uses.entry(name).or_insert(SecretUse {
                secret,
                vms: Vec::new(),
                servers: Vec::new(),
            });
            secret_use.vms.push(vm.clone());
            if !secret_use.servers.contains(&server.reference) {
                secret_use.servers.push(server.reference);
            }
        }
    }
    uses
}

async fn advance(
    context: &Context,
    collector: &mut ImageCollector,
    SecretUse { secret, vms, servers }: &SecretUse,
) -> Result<(), ConditionDetail> {
    let mut connected = Vec::new();
    for server in servers {
        let login = Login { server: server.clone(), secret: secret.clone() };
        connected.push(connection::connect_best(context, &login)?);
    }
    let key = format!("{}{}", keys::IMAGES, context.scope.suffix());
    let sources = images::sources_of_vms(context, vms);
    let stored = secret.annotations().get(&key);
    let installation = &context.scope.installation;
    let sites = Vec::from_iter(&connected);
    if let Some(ledger) = collector.advance(context, installation, stored, &sources, &sites).await {
        let patch = json!({"metadata": {"annotations": {key: ledger}}});
        secret.patch_unchanged(&context.client, patch).await?;
    }
    Ok(())
}
