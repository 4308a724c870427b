//! Every test that needs more than one crate, in one binary.

// A failed unwrap is a failed test, in helpers too.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod abandonment;
mod bootstrap;
mod client;
mod cluster_class;
mod cluster_life;
mod commands;
mod contract;
mod controllers;
mod faults;
mod guests;
mod guides;
mod habits;
mod hardware;
mod lab;
mod lost_host;
mod manager;
mod manual;
mod monitoring;
mod moves;
mod networks;
mod own_proxmox;
mod parsers;
mod patch_day;
mod pool_tokens;
mod prepared;
mod processes;
mod published;
mod recovery;
mod release;
mod rendered;
mod resilience;
mod simulator;
mod site;
mod snapshots;
mod snippets;
mod support;
mod teams;
mod upgrade;
mod validation;
mod vms;
