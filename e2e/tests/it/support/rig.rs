//! The real translation, planner, site and client against the simulator, in one process with no
//! Kubernetes and no sockets, so that the clock can be paused.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_api::{ProxmoxMachine, site::SiteSpec};
use capve_controller::claim;
use capve_e2e::proxmox::{Proxmox, TOKEN_ID};
use capve_machine_controller::translate;
use capve_proxmox::{Client, Credentials, Error, Reply, Request, Transport};
use capve_scheduler::Scheduler;
use capve_simulator::{Simulator, VmSummary};
use capve_site::{Driver, Keeper, KeeperError, Note, Progress, Report, Site, Sites, Wake};
use capve_vm::{Claim, Desired, Goal, Record};
use hyper::ext::ReasonPhrase;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::machine_spec;

/// Of the paused clock's time, which costs nothing.
const PATIENCE: Duration = Duration::from_secs(3600);

pub struct InProcess(pub Simulator);

#[async_trait]
impl Transport for InProcess {
    async fn send(&self, request: Request) -> Result<Reply, Error> {
        let builder = http::Request::builder()
            .method(request.route.method())
            .uri(format!("/api2/json{}", request.target));
        let mut http = builder.body(request.body).unwrap();
        *http.headers_mut() = request.headers;
        let (head, body) = self.0.handle(http).await.into_parts();
        let reason = head
            .extensions
            .get::<ReasonPhrase>()
            .map(|phrase| String::from_utf8_lossy(phrase.as_bytes()).into());
        Ok(Reply { status: head.status.as_u16(), reason: reason.unwrap_or_default(), body })
    }
}

pub fn token(proxmox: &Proxmox) -> Credentials {
    Credentials::token(TOKEN_ID, &proxmox.token_secret).unwrap()
}

pub fn root(proxmox: &Proxmox) -> Credentials {
    Credentials::password("root@pam", &proxmox.simulator.root_password()).unwrap()
}

pub fn client(proxmox: &Proxmox, credentials: Credentials) -> Client {
    Client::new(Arc::new(InProcess(proxmox.simulator.clone())), credentials)
}

/// One manager's view of one Proxmox.
#[derive(Clone)]
pub struct Rig {
    pub proxmox: Proxmox,
    pub sites: Arc<Sites>,
    pub site: Arc<Site>,
}

/// Stands in for a ProxmoxMachine in the API server, and for its part of the controller.
pub struct Machine {
    pub object: ProxmoxMachine,
    pub stored: Stored,
    pub joined: bool,
    pub deleting: bool,
    pub notes: Vec<Note>,
    pub rig: Rig,
    driver: Driver,
    woken: Arc<Notify>,
}

/// What outlives the manager.
pub struct Stored(pub Record);

#[async_trait]
impl Keeper for Stored {
    async fn record(&mut self, claim: &Claim) -> Result<(), KeeperError> {
        self.0 = Record::Claim(claim.to_string().parse::<Claim>().unwrap().into());
        Ok(())
    }

    fn seed(&self, claim: &Claim) -> Result<Vec<u8>, KeeperError> {
        Ok(format!("the seed of {}", claim.owner).into())
    }
}

impl Rig {
    /// With the documented token.
    pub fn new(proxmox: Proxmox) -> Self {
        Self::with_credentials(token(&proxmox), proxmox)
    }

    pub fn with_credentials(credentials: Credentials, proxmox: Proxmox) -> Self {
        let sites = Sites::new(Scheduler::default());
        let transport = Arc::new(InProcess(proxmox.simulator.clone()));
        let site =
            sites.connect_over(transport, &"https://127.0.0.1".parse().unwrap(), credentials);
        Self { proxmox, sites: sites.into(), site }
    }

    /// A worker of one MachineDeployment.
    pub fn machine(&self, name: &str, spec: Value) -> Machine {
        let labels =
            json!({"cluster.x-k8s.io/cluster-name": "c", "cluster.x-k8s.io/deployment-name": "md"});
        let object = json!({"metadata": {"name": name, "namespace": "ns", "labels": labels}, "spec": machine_spec(&self.proxmox, spec)});
        let woken = Arc::new(Notify::new());
        Machine {
            object: serde_json::from_value(object).unwrap(),
            stored: Stored(Record::Nothing),
            joined: false,
            deleting: false,
            notes: Vec::new(),
            rig: self.clone(),
            driver: Driver::new(wake(&woken)),
            woken,
        }
    }

    pub async fn running(&self, name: &str, spec: Value) -> Machine {
        let mut machine = self.machine(name, spec);
        machine.settle().await;
        machine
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
    pub fn claim(&self) -> &Claim {
        self.stored.0.claim().unwrap()
    }

    pub fn vm(&self) -> VmSummary {
        self.rig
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
    pub fn restart_in(&mut self, rig: &Rig) {
        (self.rig, self.driver) = (rig.clone(), Driver::new(wake(&self.woken)));
        if let Some(claim) = self.stored.0.claim() {
            rig.sites.books().enter(
                claim,
                translate::size(&self.object.spec),
                translate::group(&self.object),
            );
        }
    }

    pub async fn pass(&mut self) -> Report {
        let goal = if self.deleting {
            Goal::Delete(translate::teardown(&self.object))
        } else if self.stored.0.has_run() {
            Goal::Keep { joined: self.joined }
        } else {
            Goal::Provision(
                translate::blueprint(&self.object, &SiteSpec::default(), true).unwrap().into(),
            )
        };
        let want =
            Desired { owner: claim::owner(&self.object), record: self.stored.0.clone(), goal };
        let report = self.driver.advance(&self.rig.site, want, &mut self.stored).await;
        self.notes.extend(report.notes.iter().cloned());
        if report.progress == Progress::Released {
            self.rig.sites.books().close(&claim::owner(&self.object));
        }
        report
    }

    /// Makes passes as the controller would, when woken or when asked to, until one passes `check`.
    pub async fn until(&mut self, check: impl Fn(&Report) -> bool) -> Report {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let report = self.pass().await;
            if check(&report) {
                return report;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            let woken =
                timeout(report.retry_after.unwrap_or(left).min(left), self.woken.notified()).await;
            assert!(Instant::now() < deadline, "stuck at {report:?}, woken: {woken:?}");
        }
    }

    pub async fn settle(&mut self) -> Report {
        self.until(|report| report.progress == Progress::Settled).await
    }

    /// The message of the next failure or obstacle.
    pub async fn trouble(&mut self) -> String {
        match self
            .until(|report| matches!(report.progress, Progress::Failed(_) | Progress::Blocked(_)))
            .await
            .progress
        {
            Progress::Failed(error) => capve_controller::Finding::from(&error).message,
            Progress::Blocked(obstacle) => obstacle.to_string(),
            _ => unreachable!(),
        }
    }

    pub async fn delete(&mut self) {
        self.deleting = true;
        self.until(|report| report.progress == Progress::Released).await;
    }
}
