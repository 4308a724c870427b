//! Keeps the manager from starting beside another provider that acts on the same objects.

use anyhow::{Context, Result, bail};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};

/// Parts of the names that CAPPX and CAPMOX are installed under.
pub const CONFLICTING_NAMES: [&str; 3] = ["proxmox", "cappx", "capmox"];

/// Fails while clusterctl's inventory lists one.
pub async fn check(client: &Client) -> Result<()> {
    let kind = GroupVersionKind::gvk("clusterctl.cluster.x-k8s.io", "v1alpha3", "Provider");
    let inventory = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
    let providers = match inventory.list(&ListParams::default()).await {
        // Nothing here was installed by clusterctl.
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(()),
        listed => listed.context("cannot read clusterctl's inventory; check the manager's RBAC")?,
    };
    let installed = (providers.iter())
        .filter(|provider| provider.data["type"] == "InfrastructureProvider")
        .filter_map(|provider| {
            Some((provider.data["providerName"].as_str()?, provider.metadata.namespace.as_deref()?))
        });
    if let Some((name, namespace)) =
        conflicting_provider(installed.collect(), client.default_namespace())
    {
        bail!(
            "the provider {name} in namespace {namespace} acts on ProxmoxClusters and ProxmoxMachines too; \
             `capve migrate` takes over from it, and keeps every object and VM"
        );
    }
    Ok(())
}

/// Providers are given by name and namespace. Unless one is named `capve`, ours is the one at `own_namespace`.
fn conflicting_provider<'a>(
    installed: Vec<(&'a str, &'a str)>,
    own_namespace: &str,
) -> Option<(&'a str, &'a str)> {
    let has_own_name = installed.iter().any(|(name, _)| *name == "capve");
    installed.into_iter().find(|(name, namespace)| {
        CONFLICTING_NAMES.iter().any(|part| name.contains(part))
            && (has_own_name || *namespace != own_namespace)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_another_clouds_provider_nor_our_own_under_another_name_conflicts() {
        let cappx = ("proxmox", "cappx-system");
        for (installed, expected) in [
            (vec![("capve", "home"), ("vsphere", "capv-system")], None),
            (vec![("my-proxmox", "home")], None),
            (vec![("my-proxmox", "home"), cappx], Some(cappx)),
            (vec![("capve", "home"), ("proxmox", "home")], Some(("proxmox", "home"))),
        ] {
            assert_eq!(conflicting_provider(installed, "home"), expected);
        }
    }
}
