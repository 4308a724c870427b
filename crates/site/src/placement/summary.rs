//! A look at the whole site, for those who check it and place nothing.

use std::sync::Arc;

use capve_proxmox::{Error, Permissions};
use capve_scheduler::Snapshot;

use super::{Placer, snapshot};
use crate::{
    intervals::SETTINGS_TTL,
    reservations::{SiteReservations, SnapshotKey},
};

pub struct SiteSummary {
    /// Whether the site has quorum, or `None` if the credentials may not ask.
    pub quorate: Option<bool>,
    pub permissions: Arc<Permissions>,
    /// Whether the credentials are real root's.
    pub is_root: bool,
    /// No node has been asked for its bridges.
    pub snapshot: Snapshot,
}

impl Placer {
    pub async fn summary(&self) -> Result<SiteSummary, Error> {
        let site_status = match self.reader.status(SETTINGS_TTL).await {
            Err(Error::Forbidden(_)) => None,
            site_status => Some(site_status?),
        };
        let inventory = self.reader.inventory(SETTINGS_TTL).await?;
        let permissions = self.reader.permissions().await?;
        let snapshot_key = SnapshotKey::new(&inventory, &permissions, &[], &self.node_states());
        let mut last_summary = self.last_summary.lock();
        last_summary.take_if(|(of, _)| !of.is(&snapshot_key));
        let take = |reserved: &mut SiteReservations| {
            snapshot::snapshot(
                snapshot::nodes(&inventory, &permissions, &self.node_states()),
                &inventory,
                &permissions,
                reserved,
                &[],
            )
        };
        let (_, snapshot) = last_summary.get_or_insert_with(|| match site_status {
            Some(site_status) => {
                (snapshot_key, self.shared.reservations.with(site_status.site, take))
            }
            None => (snapshot_key, take(&mut SiteReservations::default())),
        });
        Ok(SiteSummary {
            quorate: site_status.map(|site_status| site_status.quorate),
            snapshot: snapshot.clone(),
            permissions,
            is_root: self.reader.is_root(),
        })
    }
}
