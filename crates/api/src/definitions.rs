//! The CustomResourceDefinitions.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::CustomResourceExt;

use crate::{
    ProxmoxCluster, ProxmoxClusterTemplate, ProxmoxInstanceType, ProxmoxMachine,
    ProxmoxMachineTemplate, ProxmoxVM,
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
    ];
    let versions = crds.iter_mut().flat_map(|crd| &mut crd.spec.versions);
    versions
        .filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
        .for_each(follow_conventions);
    crds
}

/// Brings a derived schema into line with Kubernetes, where a null is dropped rather than stored
/// for CEL rules to trip over, and integers are signed.
fn follow_conventions(schema: &mut JSONSchemaProps) {
    schema.nullable = None;
    if let Some(values) = &mut schema.enum_ {
        values.retain(|value| !value.0.is_null());
    }
    if schema.format.as_ref().is_some_and(|format| format.starts_with("uint")) {
        schema.format = Some("int32".to_owned());
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        follow_conventions(item);
    }
    schema.properties.iter_mut().flatten().for_each(|(_, field)| follow_conventions(field));
}
