//! Times placements in this process, with the manager's own code, among 10,000 claimed VMs.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use capve_api::ProxmoxMachine;
use capve_cloudinit::Documents;
use capve_controller::claim;
use capve_driver::{Driver, OwnerError, VmOwner};
use capve_proxmox::Mac;
use capve_scheduler::Scheduler;
use capve_simulator::VmSummary;
use capve_site::{Connection, Sites};
use capve_spec::ResolvedFailureDomain;
use capve_vm::{Binding, Claim, Desired, Goal};
use serde_json::json;

use super::{stage::Site, table::Table};
use crate::proxmox::TOKEN_ID;

const VMS: u32 = 10_000;
const PLACEMENTS: usize = 500;

/// Takes the claim, and ends the reconcile there.
struct Claimed(Option<Claim>);

#[async_trait]
impl VmOwner for Claimed {
    async fn record(&mut self, claim: &Claim) -> Result<(), OwnerError> {
        self.0 = Some(claim.clone());
        Err(OwnerError::Failed(String::new()))
    }

    async fn seed(&mut self, _: &Claim, _: &[Mac]) -> Result<Documents, OwnerError> {
        Err(OwnerError::Conflict)
    }
}

/// The time for which `work` runs, as opposed to waits.
async fn busy_time(work: impl Future) -> Duration {
    let (mut work, mut busy) = (pin!(work), Duration::ZERO);
    poll_fn(|context| {
        let start = Instant::now();
        let state = work.as_mut().poll(context);
        busy += start.elapsed();
        state
    })
    .await;
    busy
}

pub async fn run(table: &Table) -> Result<()> {
    let (simulated, sites) = (Site::start(64).await?, Sites::new(Scheduler::default()));
    let site = sites.connect(Connection {
        endpoint: simulated.server.url().parse()?,
        trust: capve_proxmox::Trust {
            ca_pem: Some(simulated.simulator().ca_pem()),
            ..Default::default()
        },
        credentials: capve_proxmox::Credentials::token(TOKEN_ID, &simulated.proxmox.token_secret)?,
        ssh: None,
    })?;
    let machine = |number: u32| {
        let pair = simulated.pair(&format!("c{}", number / 100), &format!("m{number}"), json!({}));
        serde_json::from_value::<ProxmoxMachine>(pair.machine)
    };
    let place = async |machine: &ProxmoxMachine| {
        let domain = ResolvedFailureDomain::default();
        let new_vm = capve_spec::machine::new_vm(machine, &domain, Default::default());
        let want = Desired {
            owner: claim::owner(machine),
            uid: claim::owner(machine).name,
            installation: "bench".into(),
            existing_vm: Default::default(),
            binding: Binding::Nothing,
            goal: Goal::Provision(new_vm?.into()),
            seed_removable: true,
            domain: None,
            may_be_enrolled: false,
            first_boot: None,
            migration: None,
            restrictions: None,
            concurrency: capve_spec::site::concurrency(&domain.site),
        };
        let (mut driver, mut vm_owner) = (Driver::new(Arc::new(|| {})), Claimed(None));
        let time = busy_time(driver.advance(&site, want, &mut vm_owner)).await;
        let Some(claim) = vm_owner.0 else { anyhow::bail!("a machine found no place") };
        sites.reservations().insert(&claim, capve_spec::machine::footprint(machine, None, false));
        Ok((time, claim))
    };

    let (_, first) = place(&machine(0)?).await?;
    for number in 1..VMS {
        let (machine, vmid, node) =
            (machine(number)?, 20_000 + number, format!("pve{}", 1 + number % 64));
        let (owner, uuid) = (claim::owner(&machine), uuid::Uuid::new_v4());
        let config =
            [("name", &*owner.name), ("tags", "worker")].map(|(k, v)| (k.into(), v.into())).into();
        let claim =
            Claim { owner, uuid, vmid: vmid.try_into()?, node: node.parse()?, ..first.clone() };
        simulated.simulator().add_vm(VmSummary { vmid, node, running: true, config });
        sites.reservations().insert(&claim, capve_spec::machine::footprint(&machine, None, false));
    }
    tokio::time::sleep(simulated.simulator().profile().timing.sample_interval).await;
    ensure!(site.reader.vmid_named("m1").await?.is_some(), "the VMs are not listed");

    let mut times = Vec::new();
    for number in (VMS..).take(PLACEMENTS) {
        times.push(place(&machine(number)?).await?.0.as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    let (median, slowest) = (times[PLACEMENTS / 2], times[PLACEMENTS - 1]);
    let mean = times.iter().sum::<f64>() / PLACEMENTS as f64;
    let measured =
        format!("{median:.2} ms as a median, {mean:.2} ms as a mean, {slowest:.0} ms at worst");
    table.row(
        "One placement among 64 nodes and 10,000 VMs",
        measured,
        "1 ms",
        median.max(mean) <= 1.0,
    );
    Ok(())
}
