//! The CustomResourceDefinitions.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::CustomResourceExt;

use crate::{
    ProxmoxCluster, ProxmoxClusterTemplate, ProxmoxInstanceType, ProxmoxMachine,
    ProxmoxMachineTemplate, ProxmoxNodeMaintenance, ProxmoxRebalance, ProxmoxVM,
};

/// The definition of every kind.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut crds = vec![
        ProxmoxCluster::crd(),
        ProxmoxClusterTemplate::crd(),
        ProxmoxMachine::crd(),
        ProxmoxMachineTemplate::crd(),
        ProxmoxInstanceType::crd(),
        ProxmoxVM::crd(),
        ProxmoxNodeMaintenance::crd(),
        ProxmoxRebalance::crd(),
    ];
    let versions = crds.iter_mut().flat_map(|crd| &mut crd.spec.versions);
    versions
        .filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
        .for_each(follow_conventions);
    crds
}

/// Brings a derived schema into line with Kubernetes, where a null is dropped rather than stored
/// for CEL rules to trip over, integers are signed, and each list says how it is merged.
fn follow_conventions(schema: &mut JSONSchemaProps) {
    schema.nullable = None;
    if let Some(values) = &mut schema.enum_ {
        values.retain(|value| !value.0.is_null());
    }
    if schema.format.as_ref().is_some_and(|format| format.starts_with("uint")) {
        schema.format = Some("int32".to_owned());
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        schema.x_kubernetes_list_type.get_or_insert_with(|| "atomic".to_owned());
        follow_conventions(item);
    }
    schema.properties.iter_mut().flatten().for_each(|(_, field)| follow_conventions(field));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(path: &str, schema: &JSONSchemaProps) {
        if let Some(JSONSchemaPropsOrArray::Schema(item)) = &schema.items {
            check(path, item);
        }
        for (name, field) in schema.properties.iter().flatten() {
            let (path, text) =
                (format!("{path}.{name}"), field.description.clone().unwrap_or_default());
            let is_choice = field.enum_.is_some() && path.contains(".spec.") && name != "arch";
            assert!(!text.is_empty() && (!is_choice || text.contains("Default")), "{path}: {text}");
            check(&path, field);
        }
    }

    #[test]
    fn every_field_is_described_and_every_choice_tells_its_default() {
        for crd in crds() {
            let schema = crd.spec.versions[0].schema.as_ref().unwrap();
            check(&crd.spec.names.kind, schema.open_api_v3_schema.as_ref().unwrap());
        }
    }
}
