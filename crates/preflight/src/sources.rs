//! Checks the templates and volumes that machines are to be made from.

use capve_api::conditions::Reason;
use capve_diagnosis::ConditionDetail;
use capve_proxmox::Error;
use capve_scheduler::{CloneMode, SourceCopy};
use capve_site::{Error as SiteError, Site, SourceError};

use crate::{Check, MachineSet, Topic};

/// Fills in where each set's source is. One that is not found is nowhere.
pub async fn locate(site: &Site, sets: &mut [MachineSet]) -> Result<Vec<Check>, Error> {
    let mut checks = Vec::new();
    for MachineSet { name, new_vm, open_size, .. } in sets {
        site.fit_architecture(new_vm).await?;
        let must_link = new_vm.request.storages.clone_mode == CloneMode::Linked;
        let request = match must_link && !site.reader.may_clone().await? {
            true => Err(SourceError::MayNotClone.into()),
            false => site.request_for(new_vm).await,
        };
        match request {
            Ok(mut request) => {
                match open_size.as_ref().map(|open| open.resources(&request)) {
                    Some(Ok(size)) => request.size = size,
                    Some(Err(error)) => {
                        let detail = format!("{name}: {error}");
                        let (problem, fix) = detail.rsplit_once("; ").unwrap_or((&detail, ""));
                        checks.push(Check::failed(Topic::Image, Reason::InvalidSpec, problem, fix));
                    }
                    None => {}
                }
                let found = request.storages.copies.as_ref().map(|copies| places(copies));
                checks.extend(found.map(|places| {
                    Check::ok(Topic::Image, format!("{name}: {} is on {places}", new_vm.source))
                }));
                new_vm.request = request;
            }
            Err(SiteError::Read(error)) if !matches!(error, Error::NodeUnreachable(_)) => {
                return Err(error);
            }
            Err(error) => {
                let ConditionDetail { reason, message } = ConditionDetail::from(&error);
                let (problem, fix) =
                    message.rsplit_once("; ").unwrap_or((&message, "correct image"));
                let topic = if reason == Reason::PermissionDenied {
                    Topic::Privileges
                } else {
                    Topic::Image
                };
                checks.push(Check::failed(topic, reason, format!("{name}: {problem}"), fix));
                new_vm.request.storages.copies = Some(Vec::new());
            }
        }
    }
    Ok(checks)
}

fn places(copies: &[SourceCopy]) -> String {
    let place = |copy: &SourceCopy| match copy.is_shared {
        true => format!("{} (shared)", copy.storage),
        false => format!("{} of {}", copy.storage, copy.node),
    };
    Vec::from_iter(copies.iter().map(place)).join(", ")
}
