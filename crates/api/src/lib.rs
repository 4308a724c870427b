//! The Kubernetes API of CAPVE: `infrastructure.cluster.x-k8s.io/v1beta1`.
//!
//! The CRDs are generated from these types, so a field's comment is the user's reference. Structs
//! and enums are `#[non_exhaustive]` because later releases add to them: start from `Default`.
//!
//! An enum whose variants have comments is given an empty description, which would otherwise replace its field's.
//!
//! A program that uses this crate picks the Kubernetes version with a `k8s-openapi` feature.

#![warn(missing_docs)]
// Clippy takes two printer columns of one type for a repeated attribute.
#![allow(clippy::duplicated_attributes)]

pub mod capi;
pub mod cloud_init;
pub mod cluster;
pub mod conditions;
mod definitions;
pub mod disk;
pub mod failure_domain;
pub mod hardware;
pub mod identity;
pub mod image;
pub mod instance_type;
pub mod interface;
pub mod ipam;
pub mod keys;
pub mod machine;
pub mod maintenance;
mod memory;
pub mod network;
pub mod options;
pub mod placement;
pub mod site;
pub mod template;
pub mod vm;
mod vm_fields;
pub mod vm_parts;

pub use crate::{
    cluster::ProxmoxCluster,
    definitions::{crd, crds},
    identity::ProxmoxClusterIdentity,
    instance_type::ProxmoxInstanceType,
    machine::ProxmoxMachine,
    maintenance::{ProxmoxNodeMaintenance, ProxmoxRebalance},
    template::{ProxmoxClusterTemplate, ProxmoxMachineTemplate},
    vm::ProxmoxVM,
};
