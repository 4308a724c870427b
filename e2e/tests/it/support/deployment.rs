//! The real controllers in this process, on a paused clock, started again whenever they crash.

use std::{future::pending, sync::Arc, time::Duration};

use capve_controller::{Context, Scope};
use capve_e2e::proxmox::Proxmox;
use parking_lot::Mutex;

use super::{
    api_server::ApiServer,
    tap::{Estate, Tap},
};

const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(900);

/// Runs until the test's runtime ends.
pub struct Deployment(Arc<Mutex<Arc<Tap>>>);

impl Deployment {
    pub fn start(server: &ApiServer, sites: &[&Proxmox]) -> Self {
        let current = Arc::<Mutex<Arc<Tap>>>::default();
        let simulators = Vec::from_iter(sites.iter().map(|site| site.simulator.clone()));
        let (server, own) = (server.clone(), current.clone());
        tokio::spawn(async move {
            let scope = Scope { installation: super::INSTALLATION.into(), ..Scope::default() };
            loop {
                let tap = own.lock().clone();
                let sites = Estate(simulators.clone(), tap.clone()).into_sites();
                let context = Context::start(server.client(tap.clone()), &scope, sites);
                tokio::select! {
                    () = tap.crashed() => *own.lock() = Arc::default(),
                    () = manage(context.into()) => unreachable!("the controllers have stopped"),
                }
            }
        });
        Self(current)
    }

    /// Of the manager that runs now.
    pub fn tap(&self) -> Arc<Tap> {
        self.0.lock().clone()
    }
}

async fn manage(context: Arc<Context>) {
    context.synced().await;
    tokio::join!(
        capve_cluster_controller::run(context.clone(), pending()),
        capve_machine_controller::run(context, BOOTSTRAP_TIMEOUT, pending()),
    );
}
