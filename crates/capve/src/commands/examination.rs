//! Examines failure domains in turn, each with the machines of those before it in place.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use capve_preflight::{Depth, Examination, Needs, check_version, dry_run, examine};
use capve_proxmox::Fingerprint;
use capve_scheduler::{Reservation, Scheduler};
use capve_site::{Site, Sites};
use futures::future::join_all;

use super::{NoAnswer, connect, manifest::Manifest, target::Target};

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
        let promised = self.promised.entry(site.reader.identity().await.ok()).or_default();
        let needs = Needs { promised: promised.clone(), ..needs.clone() };
        let mut found =
            examine(&site, &version, &needs, Depth::EveryNode).await.map_err(NoAnswer::from)?;
        found.checks.push(check_version(&version));
        for planned in dry_run(&site.shared.scheduler, &mut found.snapshot.clone(), &found.sets) {
            let request = &planned.set.new_vm.request;
            promised.extend(planned.place.map(|(place, _)| Reservation::new(request, &place)));
        }
        Ok((site, found))
    }
}

/// Leaves each ProxmoxVM's replica on the site that the manager would choose. Its other sites are
/// still checked for it. One that fits nowhere keeps them all, so that each says why.
pub async fn choose_sites(manifest: &mut Manifest, targets: &[Target], scheduler: Scheduler) {
    if manifest.vms.iter().all(|vm| vm.sets.len() == 1) {
        return;
    }
    let sites = Sites::new(scheduler);
    let opened = join_all(targets.iter().map(|target| connect::open(&sites, target))).await;
    for vm in &manifest.vms {
        let mut choices = Vec::new();
        let mut candidates = Vec::new();
        for &(part, set) in &vm.sets {
            // The examination reports a site that does not answer.
            let Ok((site, _)) = &opened[part] else { continue };
            if let Ok(candidate) =
                site.candidate(&manifest.parts[part].needs.sets[set].new_vm).await
            {
                choices.push((part, set));
                candidates.push(candidate);
            }
        }
        let Ok(best) = sites.choose(&vm.owner, &Vec::from_iter(&candidates)) else { continue };
        for &(part, set) in &vm.sets {
            if (part, set) != choices[best] {
                manifest.parts[part].needs.sets[set].replicas = 0;
            }
        }
    }
}
