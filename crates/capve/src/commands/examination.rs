//! Examines failure domains in turn, each with the machines of those before it in place.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use capve_preflight::{Depth, Examination, Needs, check_version, dry_run, examine};
use capve_proxmox::Fingerprint;
use capve_scheduler::{Reservation, Scheduler};
use capve_site::{Site, Sites};

use super::{NoAnswer, connect, target::Target};

pub struct Examiner {
    sites: Sites,
    promised: HashMap<Option<Fingerprint>, Vec<Reservation>>,
}

impl Examiner {
    pub fn new(scheduler: Scheduler) -> Self {
        Self { sites: Sites::new(scheduler), promised: HashMap::new() }
    }

    pub async fn examine(
        &mut self,
        target: &Target,
        needs: &Needs,
    ) -> Result<(Arc<Site>, Examination)> {
        let (site, version) = connect::open(&self.sites, target).await?;
        let promised = self.promised.entry(site.identity().await.ok()).or_default();
        let needs = Needs { promised: promised.clone(), ..needs.clone() };
        let mut found =
            examine(&site, &version, &needs, Depth::EveryNode).await.map_err(NoAnswer::from)?;
        found.checks.push(check_version(&version));
        for planned in dry_run(site.scheduler(), &mut found.snapshot.clone(), &found.sets) {
            let request = &planned.set.new_vm.request;
            promised.extend(planned.place.map(|(place, _)| Reservation::new(request, &place)));
        }
        Ok((site, found))
    }
}
