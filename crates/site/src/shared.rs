//! What all sites of one manager share.

use std::sync::Arc;

use capve_metrics::Metrics;
use capve_scheduler::Scheduler;

use crate::{
    environment::Environment, limits::Limiters, node_states::NodeStates,
    reservations::ReservationCache,
};

pub struct Shared {
    pub scheduler: Scheduler,
    pub reservations: ReservationCache,
    pub node_states: NodeStates,
    pub limiters: Limiters,
    pub metrics: Arc<Metrics>,
    pub(crate) environment: Box<dyn Environment>,
}
