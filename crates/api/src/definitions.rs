//! The CustomResourceDefinitions.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::CustomResourceExt;

use crate::{
    ProxmoxCluster, ProxmoxClusterIdentity, ProxmoxClusterTemplate, ProxmoxInstanceType,
    ProxmoxMachine, ProxmoxMachineTemplate, ProxmoxNodeMaintenance, ProxmoxRebalance, ProxmoxVM,
};

/// A kind's name, and the function that derives its definition, which is slow.
type Kind = (&'static str, fn() -> CustomResourceDefinition);

const KINDS: [Kind; 9] = [
    ("ProxmoxCluster", ProxmoxCluster::crd),
    ("ProxmoxClusterTemplate", ProxmoxClusterTemplate::crd),
    ("ProxmoxMachine", ProxmoxMachine::crd),
    ("ProxmoxMachineTemplate", ProxmoxMachineTemplate::crd),
    ("ProxmoxInstanceType", ProxmoxInstanceType::crd),
    ("ProxmoxVM", ProxmoxVM::crd),
    ("ProxmoxClusterIdentity", ProxmoxClusterIdentity::crd),
    ("ProxmoxNodeMaintenance", ProxmoxNodeMaintenance::crd),
    ("ProxmoxRebalance", ProxmoxRebalance::crd),
];

/// The definition of every kind.
pub fn crds() -> Vec<CustomResourceDefinition> {
    KINDS.iter().filter_map(|(kind, _)| crd(kind)).collect()
}

/// The definition of one kind, such as `ProxmoxMachine`.
pub fn crd(kind: &str) -> Option<CustomResourceDefinition> {
    let (_, derive) = KINDS.iter().find(|(name, _)| *name == kind)?;
    let mut crd = derive();
    (crd.spec.versions.iter_mut())
        .filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
        .for_each(follow_conventions);
    Some(crd)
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
            assert_eq!(super::crd(&crd.spec.names.kind).as_ref(), Some(&crd));
            let schema = crd.spec.versions[0].schema.as_ref().unwrap();
            check(&crd.spec.names.kind, schema.open_api_v3_schema.as_ref().unwrap());
        }
    }
}
