//! The time in which a VM needs nothing, and so costs no call.

use std::{sync::Arc, time::Duration};

use capve_site::{
    Site, Wake, Watch,
    intervals::{RESYNC, phase},
};
use capve_vm::{Desired, Goal, HaLimitation, Observed, Vm};
use tokio::time::Instant;

/// No poll shows that an administrator has put an HA entry right.
const HA_RECHECK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct SettledCache {
    settled: Option<Settled>,
    /// When the VM is next read in any case. That time keeps its phase, however often the VM is
    /// read in between.
    resync: Option<Instant>,
}

struct Settled {
    watch: Arc<Watch>,
    ha_status: Option<Result<(), HaLimitation>>,
    until: Instant,
}

impl SettledCache {
    /// Returns how long it lasts, unless the VM changes. It ends by the `deadline`, if there is one.
    pub fn begin(
        &mut self,
        site: &Arc<Site>,
        want: &Desired,
        seen: &Observed,
        deadline: Option<Instant>,
        wake: &Wake,
    ) -> Duration {
        let (Some(vm), now) = (&seen.vm, Instant::now()) else { return RESYNC };
        let resync = self.resync.get_or_insert_with(|| now + phase(vm.vmid));
        while *resync <= now {
            *resync += RESYNC;
        }
        let (ha_status, is_enrolled) = match (&want.goal, want.binding.claim(), &seen.ha) {
            (Goal::Maintain { ha: Some(wanted), .. }, Some(claim), Some(Ok(view))) => (
                Some(wanted.limitation(claim, vm, view).map_or(Ok(()), Err)),
                view.config.resource(&vm.vmid.sid()).is_some_and(|it| !it.is_suspended()),
            ),
            _ => (None, false),
        };
        let mut until = want.synced_spec().map_or(*resync, |spec| now + spec.drift_interval);
        if let Some(Err(
            HaLimitation::Suspended(_) | HaLimitation::Overruled(_) | HaLimitation::EnrolledByHand,
        )) = ha_status
        {
            until = until.min(now + HA_RECHECK);
        }
        let until = deadline.map_or(until, |deadline| deadline.min(until));
        let ha_layout = match (&want.goal, &seen.ha) {
            (Goal::Maintain { ha: Some(ha), .. }, Some(Ok(view))) if ha.spread.is_some() => {
                Some(view.layout.clone())
            }
            _ => None,
        };
        let watch = site.watches.add(
            vm.clone(),
            seen.site_status.site,
            is_enrolled,
            ha_layout,
            wake.clone(),
        );
        self.settled = Some(Settled { watch, ha_status, until });
        until - now
    }

    pub fn end(&mut self) {
        self.settled = None;
    }

    /// The VM as it was seen, and for how much longer that will do.
    pub fn holds(&mut self) -> Option<(&Vm, Duration)> {
        let now = Instant::now();
        self.settled.take_if(|settled| !settled.watch.holds() || now >= settled.until);
        self.settled.as_ref().map(|settled| (&settled.watch.vm, settled.until - now))
    }

    pub fn ha_status(&self) -> Option<Result<(), HaLimitation>> {
        self.settled.as_ref()?.ha_status.clone()
    }
}
