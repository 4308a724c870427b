//! `capve vms`.

use std::fmt;

use anyhow::Result;
use capve_scheduler::Scheduler;
use capve_site::{OwnedResource, OwnedResources, ResourceKind, Sites, owned_resources};
use clap::Args;
use serde::Serialize;

use super::{Exit, NoAnswer, connect, output, owners::Owners, target::Target};

#[derive(Args)]
pub struct Options {
    /// List only the VMs, seeds and kept disks that no object in KUBECONFIG's management cluster owns
    #[arg(long)]
    orphans: bool,
    #[command(flatten)]
    output: output::Options,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    resources: OwnedResources,
    #[serde(skip)]
    only_orphans: bool,
}

pub async fn run(options: Options) -> Result<Exit> {
    let (site, _) =
        connect::open(&Sites::new(Scheduler::default()), &Target::from_environment()?).await?;
    let mut resources = if options.orphans {
        // Before and after, so that neither a new machine's VM nor a going one's is taken for an orphan.
        let mut owners = Owners::default();
        owners.read().await?;
        let mut resources = owned_resources(&site.reader).await.map_err(NoAnswer::from)?;
        owners.read().await?;
        resources.items.retain(|item| is_orphan(item, &owners));
        resources
    } else {
        owned_resources(&site.reader).await.map_err(NoAnswer::from)?
    };
    resources.items.sort_by(|a, b| (a.kind, &a.owner, &a.node).cmp(&(b.kind, &b.owner, &b.node)));

    let exit = match (resources.unread.is_empty(), options.orphans && !resources.items.is_empty()) {
        (false, _) => Exit::NoAnswer,
        (true, true) => Exit::Found,
        (true, false) => Exit::Well,
    };
    options.output.print(&Report { resources, only_orphans: options.orphans }).map(|()| exit)
}

fn is_orphan(item: &OwnedResource, owners: &Owners) -> bool {
    // A file's owner is only inferred from its VM's stamp.
    let stamp = item
        .owner
        .as_deref()
        .filter(|_| !matches!(item.kind, ResourceKind::Seed | ResourceKind::Disk));
    !matches!(item.kind, ResourceKind::Image | ResourceKind::Base | ResourceKind::Prepared)
        && !item.uuid.is_some_and(|uuid| owners.has(uuid, stamp))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let OwnedResources { items, unread, sees_all_vms } = &self.resources;
        let rows = items.iter().map(|item| {
            let or_dash = |text: Option<String>| text.unwrap_or("-".to_owned());
            [
                item.kind.to_string(),
                item.node.as_ref().map_or("(shared)".to_owned(), ToString::to_string),
                or_dash(item.vmid.map(|vmid| vmid.to_string())),
                match &item.kubernetes_version {
                    Some(version) => format!("{} ({version})", item.name),
                    None => item.name.clone(),
                },
                or_dash(item.state.map(String::from)),
                or_dash(item.owner.clone()),
            ]
        });
        match (items.is_empty(), self.only_orphans) {
            (true, true) => writeln!(f, "No orphans found.")?,
            (true, false) => writeln!(f, "Nothing of CAPVE's found.")?,
            (false, _) => f.write_str(&output::table(
                ["KIND", "NODE", "VMID", "NAME", "STATE", "OWNER"],
                rows,
            ))?,
        }
        if self.only_orphans && !items.is_empty() {
            writeln!(
                f,
                "\nAnother management cluster may own these. Check that before you destroy any."
            )?;
        }
        if !sees_all_vms {
            writeln!(f, "\nVMs that the credentials may not see were not looked at.")?;
        }
        unread.iter().try_for_each(|problem| writeln!(f, "\nThe list is incomplete: {problem}."))
    }
}
