//! The real translation, planner, site and client against the simulator, in one process with no
//! Kubernetes and no sockets, so that the clock can be paused.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use capve_api::{ProxmoxMachine, site::BootstrapDelivery};
use capve_cloudinit::Documents;
use capve_controller::{claim, progress::obstacle};
use capve_diagnosis::ConditionDetail;
use capve_driver::{AddressQuery, Driver, DriverEvent, OwnerError, Progress, Report, VmOwner};
use capve_e2e::proxmox::{Proxmox, TOKEN_ID};
use capve_proxmox::{Client, Credentials, Mac, Trust};
use capve_simulator::VmSummary;
use capve_site::{Connection, Operation, Site, Sites, Ssh, Wake};
use capve_spec::{CommonSpec, ResolvedFailureDomain, SpecContext};
use capve_vm::{Binding, Claim, Desired, Goal};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    INSTALLATION,
    fault_injector::{FaultInjector, InProcess, SimulatedEnvironment, WriteFault, endpoint},
    machine_spec,
    sftp::any_login,
};

/// Of the paused clock's time, which costs nothing.
const WAIT_TIMEOUT: Duration = Duration::from_secs(3600);

pub fn token(proxmox: &Proxmox) -> Credentials {
    Credentials::token(TOKEN_ID, &proxmox.token_secret).unwrap()
}

pub fn root(proxmox: &Proxmox) -> Credentials {
    Credentials::password("root@pam", &proxmox.simulator.root_password()).unwrap()
}

pub fn client(proxmox: &Proxmox, credentials: Credentials) -> Client {
    Client::new(Arc::new(InProcess(proxmox.simulator.clone(), Arc::default())), credentials)
}

/// Asks for the first NIC's addresses.
pub fn first_nic() -> AddressQuery {
    AddressQuery { nics: vec![(0, Vec::new())], ..AddressQuery::default() }
}

pub fn working(operation: Operation) -> impl Fn(&Report) -> bool {
    move |report| report.progress == Progress::Working(Some(operation))
}

/// One manager's view of one Proxmox.
#[derive(Clone)]
pub struct DriverHarness {
    pub proxmox: Proxmox,
    pub sites: Arc<Sites>,
    pub injector: Arc<FaultInjector>,
    credentials: Credentials,
    /// The nodes whose APIs it knows, and the site through each.
    endpoints: Vec<(&'static str, Arc<Site>)>,
    successor: Arc<OnceLock<DriverHarness>>,
}

/// Stands in for a ProxmoxMachine in the API server, and for its part of the controller.
pub struct Machine {
    pub object: ProxmoxMachine,
    pub domain: ResolvedFailureDomain,
    pub stored: Stored,
    pub joined: bool,
    pub seed_removable: bool,
    pub deleting: bool,
    pub events: Vec<DriverEvent>,
    pub harness: DriverHarness,
    pub woken: Arc<Notify>,
    driver: Driver,
}

/// What outlives the manager.
pub struct Stored {
    pub binding: Binding,
    /// Whether the finalizer has been removed.
    pub gone: bool,
}

struct StoredOwner<'a> {
    stored: &'a mut Stored,
    injector: &'a FaultInjector,
}

#[async_trait]
impl VmOwner for StoredOwner<'_> {
    async fn record(&mut self, claim: &Claim) -> Result<(), OwnerError> {
        let binding = Binding::Claim(claim.to_string().parse::<Claim>().unwrap().into());
        match self.injector.write_object("record the claim", || self.stored.binding = binding).await
        {
            Some(WriteFault::LoseReply) => Err(OwnerError::Failed("connection closed".into())),
            _ => Ok(()),
        }
    }

    async fn seed(&mut self, claim: &Claim, macs: &[Mac]) -> Result<Documents, OwnerError> {
        let user_data = format!("the seed of {} at {}", claim.owner, macs[0]).into();
        Ok(Documents { user_data, ..Documents::default() })
    }
}

impl DriverHarness {
    /// With the documented token.
    pub fn new(proxmox: Proxmox) -> Self {
        Self::with_credentials(token(&proxmox), proxmox)
    }

    pub fn with_credentials(credentials: Credentials, proxmox: Proxmox) -> Self {
        Self::through(&["pve1"], credentials, proxmox)
    }

    /// With an endpoint on each of `nodes`.
    pub fn through(nodes: &[&'static str], credentials: Credentials, proxmox: Proxmox) -> Self {
        let injector = Arc::<FaultInjector>::default();
        let sites =
            SimulatedEnvironment(vec![proxmox.simulator.clone()], injector.clone()).into_sites();
        let endpoints = nodes.iter().map(|node| {
            let connection = Connection {
                endpoint: endpoint(node).parse().unwrap(),
                trust: Trust::default(),
                credentials: credentials.clone(),
                ssh: Some(Ssh { access: any_login(), port: 22, hosts: Default::default() }),
            };
            (*node, sites.connect(connection).unwrap())
        });
        Self {
            endpoints: endpoints.collect(),
            proxmox,
            sites: sites.into(),
            injector,
            credentials,
            successor: Arc::default(),
        }
    }

    pub fn site(&self) -> Arc<Site> {
        let mut sites = self.endpoints.iter().map(|(_, site)| site.clone());
        sites.next().unwrap().or_fallback(sites.collect())
    }

    /// The manager that takes over when this one crashes.
    pub fn successor(&self) -> Self {
        let nodes: Vec<_> = self.endpoints.iter().map(|(node, _)| *node).collect();
        self.successor
            .get_or_init(|| Self::through(&nodes, self.credentials.clone(), self.proxmox.clone()))
            .clone()
    }

    /// A worker of one MachineDeployment.
    pub fn machine(&self, name: &str, spec: Value) -> Machine {
        let labels =
            json!({"cluster.x-k8s.io/cluster-name": "c", "cluster.x-k8s.io/deployment-name": "md"});
        let object = json!({"metadata": {"name": name, "namespace": "ns", "uid": fastrand::u64(..).to_string(), "labels": labels}, "spec": machine_spec(&self.proxmox, spec)});
        let woken = Arc::new(Notify::new());
        Machine {
            object: serde_json::from_value(object).unwrap(),
            domain: ResolvedFailureDomain::default(),
            stored: Stored { binding: Binding::Nothing, gone: false },
            joined: false,
            seed_removable: true,
            deleting: false,
            events: Vec::new(),
            harness: self.clone(),
            driver: Driver::new(wake(&woken)),
            woken,
        }
    }

    pub async fn running(&self, name: &str, spec: Value) -> Machine {
        let mut machine = self.machine(name, spec);
        machine.settle().await;
        machine
    }

    pub async fn admin_through(&self, node: &str, call: &str) {
        Proxmox { simulator: self.proxmox.simulator.through(node), ..self.proxmox.clone() }
            .admin(call, Value::Null)
            .await
            .unwrap();
    }

    pub async fn admin(&self, call: &str, parameters: Value) {
        self.proxmox.admin(call, parameters).await.unwrap();
    }
}

fn wake(woken: &Arc<Notify>) -> Wake {
    let woken = woken.clone();
    Arc::new(move || woken.notify_one())
}

impl Machine {
    pub fn use_snippets(&mut self, storage: &str) {
        self.domain.site.bootstrap_delivery = Some(BootstrapDelivery::Snippets);
        self.domain.site.storage.get_or_insert_default().name = Some(storage.to_owned());
    }

    pub fn claim(&self) -> &Claim {
        self.stored.binding.claim().unwrap()
    }

    pub fn vm(&self) -> VmSummary {
        self.harness
            .proxmox
            .simulator
            .vms()
            .into_iter()
            .find(|vm| vm.vmid == self.claim().vmid.get())
            .unwrap()
    }

    /// The API path of its VM.
    pub fn path(&self) -> String {
        format!("/nodes/{}/qemu/{}", self.vm().node, self.claim().vmid)
    }

    /// Hands the machine to a new manager, which knows only what was stored.
    pub fn restart_in(&mut self, harness: &DriverHarness) {
        (self.harness, self.driver) = (harness.clone(), Driver::new(wake(&self.woken)));
        if let Some(claim) = self.stored.binding.claim().filter(|_| !self.stored.gone) {
            harness
                .sites
                .reservations()
                .insert(claim, capve_spec::machine::footprint(&self.object, None, false));
        }
    }

    /// One reconcile, by the next manager if this one crashes.
    pub async fn pass(&mut self) -> Report {
        loop {
            let injector = self.harness.injector.clone();
            tokio::select! {
                biased;
                () = injector.crashed() => {}
                report = self.reconcile(&injector) => return report,
            }
            self.restart_in(&self.harness.successor());
        }
    }

    async fn reconcile(&mut self, injector: &FaultInjector) -> Report {
        let owner = claim::owner(&self.object);
        let binding = self.stored.binding.clone();
        let goal = match (self.deleting, binding.has_run()) {
            (true, _) => Goal::Delete(capve_spec::machine::teardown(&self.object, None)),
            (false, true) => Goal::Maintain {
                joined: self.joined,
                ha: CommonSpec::of_machine(&self.object.spec).ha_spec(&self.domain).map(Box::new),
                spec: None,
            },
            (false, false) => {
                let spec_context = SpecContext {
                    installation: INSTALLATION,
                    now: self.harness.sites.now(),
                    ..Default::default()
                };
                Goal::Provision(
                    capve_spec::machine::new_vm(&self.object, &self.domain, spec_context)
                        .unwrap()
                        .into(),
                )
            }
        };
        let mut report = Report {
            progress: Progress::Released,
            percent: None,
            node_down_for: None,
            failing_nodes: Vec::new(),
            is_vm_present: false,
            retry_after: None,
            claim: None,
            vm: None,
            ha_status: None,
            events: Vec::new(),
        };
        if !(self.stored.gone || (self.deleting && binding == Binding::Nothing)) {
            let want = Desired {
                owner: owner.clone(),
                uid: self.object.metadata.uid.clone().unwrap_or_default(),
                installation: INSTALLATION.into(),
                existing_vm: claim::existing_vm(&self.object).unwrap(),
                binding,
                goal,
                seed_removable: self.seed_removable,
                domain: self.domain.name.clone(),
                may_be_enrolled: false,
                first_boot: None,
                migration: None,
                restrictions: None,
                concurrency: capve_spec::site::concurrency(&self.domain.site),
            };
            let mut vm_owner = StoredOwner { stored: &mut self.stored, injector };
            report = self.driver.advance(&self.harness.site(), want, &mut vm_owner).await;
            self.events.extend(report.events.iter().cloned());
        }
        if report.progress == Progress::Released && !self.stored.gone {
            injector.write_object("remove the finalizer", || self.stored.gone = true).await;
            self.harness.sites.reservations().remove(&owner);
        }
        report
    }

    /// Waits as the controller would: until it is woken, the reconcile's time is up, or the manager crashes.
    pub async fn rest(&self, report: &Report) {
        tokio::select! {
            biased;
            () = self.harness.injector.crashed() => {}
            () = self.woken.notified() => {}
            () = sleep(report.retry_after.unwrap_or(WAIT_TIMEOUT).min(WAIT_TIMEOUT)) => {}
        }
    }

    /// Reconciles until one passes `check`.
    pub async fn until(&mut self, check: impl Fn(&Report) -> bool) -> Report {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let report = self.pass().await;
            if check(&report) {
                return report;
            }
            self.rest(&report).await;
            assert!(Instant::now() < deadline, "stuck at {report:?}");
        }
    }

    pub async fn settle(&mut self) -> Report {
        self.until(|report| report.progress == Progress::Settled).await
    }

    /// The message of the next fault.
    pub async fn trouble(&mut self) -> String {
        let fault = |report: &Report| obstacle(&report.progress).filter(ConditionDetail::is_fault);
        fault(&self.until(|report| fault(report).is_some()).await).unwrap().message
    }

    pub async fn delete(&mut self) {
        self.deleting = true;
        self.until(|report| report.progress == Progress::Released).await;
    }
}
