//! Works out what a migration would make of each cluster, and what stands in its way.

use std::fmt;

use capve_scheduler::Scheduler;
use capve_site::Site;
use serde::Serialize;
use serde_json::Value;

use super::{
    cappx,
    examination::{Certificate, Examined, examine},
    machines,
    snapshot::{Snapshot, Source, is_member, secret_of},
};
use crate::commands::{
    capmox::{self, Conversion, Converted, Settings, lookup::Objects},
    examination::Examiner,
    findings::{Finding, describe},
    manifest::objects::{items, kind, name, namespace},
    trust::Trust,
};

pub struct Survey {
    /// What becomes of each of the snapshot's objects.
    pub results: Vec<Converted>,
    pub untrusted: Vec<Certificate>,
    pub report: Report,
}

#[derive(Serialize)]
pub struct Report {
    pub source: &'static str,
    pub clusters: Vec<Section>,
    pub management: Section,
}

/// What there is to say about one cluster.
#[derive(Default, Serialize)]
pub struct Section {
    pub namespace: String,
    pub name: String,
    pub changes: Vec<String>,
    pub findings: Vec<Finding>,
}

impl Survey {
    pub async fn make(snapshot: &Snapshot, source: Source, trust: &Trust) -> Self {
        let Conversion { results, findings } = match source {
            Source::Cappx => cappx::convert(&snapshot.objects, trust),
            Source::Capmox => {
                let settings =
                    Settings { trust: trust.clone(), is_complete: true, ..Settings::default() };
                capmox::convert(&snapshot.objects, &settings)
            }
        };
        let converted = results.iter().flat_map(|it| [&it.object].into_iter().chain(&it.added));
        let converted = Vec::from_iter(converted.cloned());
        let report = Report {
            source: source.name(),
            clusters: Vec::new(),
            management: management(snapshot, source),
        };
        let mut survey = Self { results, untrusted: Vec::new(), report };

        let mut examiner = Examiner::new(Scheduler::default());
        for cluster in snapshot.clusters() {
            let mut section = Section {
                namespace: namespace(cluster).into(),
                name: name(cluster).into(),
                ..Section::default()
            };
            section.findings.extend(unsettled(snapshot, source, cluster));
            section.changes.push(match cluster["spec"]["paused"] == true {
                true => "is paused, and stays so".to_owned(),
                false => "is paused until the end".to_owned(),
            });
            match examine(&mut examiner, cluster, Objects(&converted)).await {
                Ok(Examined::Reached(site, found)) => {
                    section.findings.extend(found);
                    match source {
                        Source::Capmox => {
                            survey.take_machines(snapshot, cluster, &site, &mut section).await
                        }
                        Source::Cappx => {
                            section.changes.push("keeps its objects and VMs as they are".to_owned())
                        }
                    }
                }
                Ok(Examined::Untrusted(certificate)) => {
                    section.findings.push(Finding::obstacle(format_args!(
                        "{} shows a certificate that nothing vouches for, with the fingerprint {}; pass --ca-file with a copy of /etc/pve/pve-root-ca.pem, or --fingerprint if System > Certificates shows the same",
                        certificate.endpoint, certificate.fingerprint
                    )));
                    survey.untrusted.push(certificate);
                }
                Err(error) => section.findings.push(Finding::obstacle(format_args!("{error:#}"))),
            }
            survey.report.clusters.push(section);
        }
        for finding in findings {
            let is_its = |it: &&mut Section| {
                finding.cluster == Some((it.namespace.clone(), it.name.clone()))
            };
            let section = survey.report.clusters.iter_mut().find(is_its);
            section.unwrap_or(&mut survey.report.management).findings.push(finding);
        }
        survey
    }

    /// Completes the conversion of the machines that CAPMOX has made for `cluster`.
    async fn take_machines(
        &mut self,
        snapshot: &Snapshot,
        cluster: &Value,
        site: &Site,
        section: &mut Section,
    ) {
        let (mut machines, mut claims) = (Vec::new(), Vec::new());
        for (old, new) in snapshot.objects.iter().zip(&mut self.results) {
            match kind(old) {
                "ProxmoxMachine" if is_member(old, cluster) && is_provisioned(old) => {
                    machines.push((old, &mut new.object))
                }
                "IPAddressClaim" if namespace(old) == namespace(cluster) => {
                    claims.push(&mut new.object)
                }
                _ => {}
            }
        }
        let (count, mut vms, mut addresses) = (machines.len(), 0, 0);
        for (old, new) in machines {
            let mut findings = Vec::new();
            match machines::claim_vm(site, old, new, &mut findings).await {
                Ok(is_there) => vms += usize::from(is_there),
                Err(error) => findings.push(Finding::obstacle(format_args!("{error:#}"))),
            }
            section.findings.extend(findings.into_iter().map(|finding| finding.about(old)));
            addresses += machines::alias_addresses(new, &mut claims);
        }
        if vms == 0 && count > 0 {
            section.findings.push(Finding::obstacle("the token sees none of its VMs; check that its credentials are for their Proxmox and pool"));
        }
        let login = match Objects(&snapshot.objects).proxmox_cluster_of(cluster).and_then(secret_of)
        {
            Some((_, secret)) => format!("a copy of Secret {secret}"),
            None => "a ProxmoxClusterIdentity with the credentials of CAPMOX's manager".to_owned(),
        };
        section.changes.extend([
            format!("has its ProxmoxCluster, machine templates and ProxmoxMachines ({count}) converted in place"),
            format!("keeps its VMs ({vms}) and address claims ({addresses}); each VM gets a line in its notes"),
            format!("reaches Proxmox through {login}"),
        ]);
    }
}

fn is_provisioned(machine: &Value) -> bool {
    let status = &machine["status"];
    !machine["spec"]["providerID"].is_null()
        && (status["initialization"]["provisioned"] == true || status["ready"] == true)
}

/// A finding for each object of `cluster` that is being made or deleted.
fn unsettled(snapshot: &Snapshot, source: Source, cluster: &Value) -> Vec<Finding> {
    let mut findings = Vec::new();
    for object in snapshot.objects.iter().filter(|it| is_member(it, cluster) || *it == cluster) {
        let finding = if !object["metadata"]["deletionTimestamp"].is_null() {
            Finding::obstacle("it is being deleted; wait until it is gone")
        } else if kind(object) != "ProxmoxMachine" || is_provisioned(object) {
            continue;
        } else if source == Source::Capmox {
            Finding::obstacle("CAPMOX has not finished it; wait for that, or delete its Machine")
        } else {
            Finding::note("CAPPX has not finished it, so CAPVE will leave any VM of its alone")
        };
        findings.push(finding.about(object));
    }
    findings
}

fn management(snapshot: &Snapshot, source: Source) -> Section {
    let mut section = Section::default();
    let (findings, old) = (&mut section.findings, source.name());
    if !snapshot.has_current_cluster_api {
        findings
            .push(Finding::obstacle("CAPVE needs Cluster API 1.11 or later; upgrade that first"));
    }
    for machine in snapshot.of_kind("ProxmoxMachine").filter(|_| snapshot.has_current_cluster_api) {
        if !snapshot.clusters().any(|cluster| is_member(machine, cluster)) {
            findings.push(
                Finding::obstacle(
                    "it is in no Cluster that has a ProxmoxCluster; delete it, or restore that",
                )
                .about(machine),
            );
        }
    }
    if snapshot.provider.deployments.is_empty() {
        findings.push(Finding::note(format_args!(
            "no Deployment is labelled as {old}'s; if its manager runs, stop that first"
        )));
    }
    for deployment in &snapshot.provider.deployments {
        if let Some(owner) = items(&deployment["metadata"]["ownerReferences"]).next() {
            let text = format_args!(
                "{} {} would start it again; delete that with --cascade=orphan while its operator is stopped",
                kind(owner),
                owner["name"]
            );
            findings.push(Finding::obstacle(text).about(deployment));
        }
        section.changes.push(format!("loses {old}, in the namespace {}", namespace(deployment)));
    }
    section.changes.push(format!("gets CAPVE {} and its CRDs", env!("CARGO_PKG_VERSION")));
    if source == Source::Capmox {
        section.changes.push(
            "has Cluster API's managers restarted, which still watch the old version".to_owned(),
        );
    }
    section
}

impl Report {
    pub fn has_obstacle(&self) -> bool {
        let sections = self.clusters.iter().chain([&self.management]);
        sections.flat_map(|section| &section.findings).any(Finding::is_obstacle)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let clusters =
            self.clusters.iter().map(|it| (format!("Cluster {}/{}", it.namespace, it.name), it));
        for (title, section) in
            clusters.chain([("The management cluster".to_owned(), &self.management)])
        {
            writeln!(f, "{title}")?;
            for change in &section.changes {
                writeln!(f, "  {change}")?;
            }
            writeln!(f, "{}", describe(&section.findings))?;
        }
        Ok(())
    }
}
