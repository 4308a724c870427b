//! A look at the whole site, for those who check it and place nothing.

use std::sync::Arc;

use capve_proxmox::{Error, Permissions};
use capve_scheduler::{Scheduler, Snapshot};

use crate::{
    Site,
    books::{Basis, Book},
    site::SETTINGS_LIFE,
    tally,
};

pub struct Survey {
    /// `None` if the credentials may not ask.
    pub quorate: Option<bool>,
    pub permissions: Arc<Permissions>,
    /// Whether the credentials are real root's.
    pub is_root: bool,
    /// No node has been asked for its bridges.
    pub snapshot: Snapshot,
}

impl Site {
    pub fn scheduler(&self) -> &Scheduler {
        &self.commons.scheduler
    }

    pub async fn has_pool(&self, name: &str) -> Result<bool, Error> {
        self.client.has_pool(name).await
    }

    pub async fn survey(&self) -> Result<Survey, Error> {
        let site_status = match self.status(SETTINGS_LIFE).await {
            Err(Error::Forbidden(_)) => None,
            site_status => Some(site_status?),
        };
        let inventory = self.inventory(SETTINGS_LIFE).await?;
        let permissions = self.permissions().await?;
        let (basis, mut surveyed) =
            (Basis::new(&inventory, &permissions, &[]), self.surveyed.lock());
        surveyed.take_if(|(of, _)| !of.is(&basis));
        let take = |book: &mut Book| {
            tally::snapshot(tally::nodes(&inventory, &permissions), &inventory, book, &[])
        };
        let (_, snapshot) = surveyed.get_or_insert_with(|| match site_status {
            Some(site_status) => (basis, self.commons.books.with(site_status.site, take)),
            None => (basis, take(&mut Book::default())),
        });
        Ok(Survey {
            quorate: site_status.map(|site_status| site_status.quorate),
            snapshot: snapshot.clone(),
            permissions,
            is_root: self.is_root(),
        })
    }
}
