//! Reads bootstrap data from its Secret.

use capve_api::conditions::Reason;
use capve_cloudinit::Bootstrap;
use capve_diagnosis::ConditionDetail;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use crate::Context;

/// The bootstrap data under `key` in the Secret `name`.
pub async fn read_bootstrap(
    context: &Context,
    namespace: &str,
    name: &str,
    key: &str,
) -> Result<Bootstrap, ConditionDetail> {
    let secret = Api::<Secret>::namespaced(context.client.clone(), namespace).get_opt(name).await?;
    let value =
        secret.and_then(|secret| secret.data?.remove(key)).filter(|value| !value.0.is_empty());
    let Some(value) = value else {
        let message = format!("waiting for Secret {name} to have a key `{key}`");
        return Err(ConditionDetail::new(Reason::WaitingForBootstrapData, message));
    };
    if value.0.len() > Bootstrap::SIZE_LIMIT {
        let problem = format!(
            "it is over {} KiB; fetch large files at boot instead",
            Bootstrap::SIZE_LIMIT >> 10
        );
        return Err(ConditionDetail::invalid(
            &format!("the bootstrap data in Secret {name}"),
            problem,
        ));
    }
    Ok(Bootstrap::new(value.0))
}
