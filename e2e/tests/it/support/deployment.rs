//! The real controllers in this process, on a paused clock, started again whenever they crash.

use std::{
    future::pending,
    sync::{Arc, Weak},
    time::Duration,
};

use capve_controller::{Context, Scope};
use capve_e2e::proxmox::Proxmox;
use capve_site::Sites;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use kube::Client;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    api_server::ApiServer,
    fault_injector::{FaultInjector, SimulatedEnvironment},
};

const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(900);
/// Longer than any request is on its way, and than any retry or recheck takes to come.
const QUIET_PERIOD: Duration = Duration::from_secs(100);

/// Runs until the test's runtime ends.
pub struct Deployment {
    injector: Arc<Mutex<Arc<FaultInjector>>>,
    context: Arc<Mutex<Weak<Context>>>,
}

impl Deployment {
    pub fn start(server: &ApiServer, sites: &[&Proxmox]) -> Self {
        Self::start_as(super::INSTALLATION, server, sites)
    }

    pub fn start_as(installation: &str, server: &ApiServer, sites: &[&Proxmox]) -> Self {
        let simulators = Vec::from_iter(sites.iter().map(|site| site.simulator.clone()));
        let server = server.clone();
        Self::start_with(installation, move |injector| {
            (
                server.client(injector.clone()),
                SimulatedEnvironment(simulators.clone(), injector).into_sites(),
            )
        })
    }

    /// `connect` gives each manager its way to Kubernetes and to Proxmox, through its fault injector.
    pub fn start_with(
        installation: &str,
        connect: impl Fn(Arc<FaultInjector>) -> (Client, Sites) + Send + 'static,
    ) -> Self {
        let scope = Scope { installation: installation.into(), ..Scope::default() };
        let current = Arc::<Mutex<Arc<FaultInjector>>>::default();
        let context = Arc::<Mutex<Weak<Context>>>::default();
        let (own, latest) = (current.clone(), context.clone());
        tokio::spawn(async move {
            loop {
                let injector = own.lock().clone();
                let (client, sites) = connect(injector.clone());
                let context = Arc::new(Context::start(client, &scope, sites));
                *latest.lock() = Arc::downgrade(&context);
                tokio::select! {
                    () = injector.crashed() => *own.lock() = Arc::default(),
                    () = manage(context) => unreachable!("the controllers have stopped"),
                }
            }
        });
        Self { injector: current, context }
    }

    /// Lets everything land, and checks that neither this manager nor a new one writes anything more.
    pub async fn assert_at_rest(&self) {
        sleep(QUIET_PERIOD).await;
        let injector = self.injector();
        injector.writes.lock().clear();
        sleep(QUIET_PERIOD).await;
        injector.crash();
        sleep(QUIET_PERIOD).await;
        for injector in [injector, self.injector()] {
            assert_eq!(*injector.writes.lock(), [""; 0], "a further pass wrote");
        }
    }

    /// Of the manager that runs now.
    pub fn injector(&self) -> Arc<FaultInjector> {
        self.injector.lock().clone()
    }

    pub fn scrape(&self) -> String {
        capve_controller::metrics::scrape(&self.context.lock().upgrade().unwrap())
    }
}

async fn manage(context: Arc<Context>) {
    context.synced().await;
    context.sites.metrics().leader.set(1);
    let never = pending().boxed().shared();
    // Unlike `join!`, this polls only what was woken, which makes an idle hour much cheaper.
    let parts = FuturesUnordered::from_iter([
        capve_maintenance_controller::start(context.clone(), never.clone()),
        capve_cluster_controller::run(context.clone(), never.clone()),
        capve_cluster_controller::run_identities(context.clone(), never.clone()),
        capve_vm_controller::run(context.clone(), never.clone()),
        capve_controller::secret_finalizer::release_unused(&context).boxed(),
        capve_controller::orphans::watch(&context).boxed(),
        capve_machine_controller::run(context.clone(), BOOTSTRAP_TIMEOUT, never.clone()),
    ]);
    parts.collect().await
}
