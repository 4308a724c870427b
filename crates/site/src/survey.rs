//! A look at the whole site, for those who check it and place nothing.

use std::sync::Arc;

use capve_proxmox::{Error, Permissions};
use capve_scheduler::{Scheduler, Snapshot};

use crate::{Site, books::Book, site::SETTINGS_LIFE, tally};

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
        let standing = match self.standing(SETTINGS_LIFE).await {
            Err(Error::Forbidden(_)) => None,
            standing => Some(standing?),
        };
        let inventory = self.inventory(SETTINGS_LIFE).await?;
        let permissions = self.permissions().await?;
        let nodes = tally::nodes(&inventory, &permissions);
        let take = |book: &mut Book| tally::snapshot(nodes, &inventory, book, &[]);
        Ok(Survey {
            quorate: standing.map(|standing| standing.quorate),
            permissions,
            is_root: self.is_root(),
            snapshot: match standing {
                Some(standing) => self.commons.books.with(standing.site, take),
                None => take(&mut Book::default()),
            },
        })
    }
}
