//! The decisions about a builder VM: whether its build has succeeded, and when it goes.

use std::time::Duration;

use capve_proxmox::{Power, VolumeId};
use serde::{Deserialize, Serialize};

use crate::{Claim, Owner, PastTask, Vm};

/// A failed build may have fetched gigabytes, so the pause doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);
/// The tasks after which a guest boots.
const BOOTS: [&str; 5] = ["qmstart", "qmreboot", "qmreset", "qmrollback", "qmrestore"];

/// What a builder is for, and how far it has come. An annotation of the builder stores this type:
/// its serialized form must not change. Times are in seconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    /// The prepared image's recipe. Its ID also takes the builder's namespace, so that no builder
    /// can make the image of another namespace.
    pub recipe: String,
    /// The installation whose base it makes.
    pub installation: String,
    pub kubernetes_version: Option<String>,
    /// The object whose hardware and network the builder has.
    pub requester: Owner,
    pub timeout_seconds: u64,
    /// How many builds in a row have failed before this one.
    pub earlier_failures: u32,
    pub phase: BuildPhase,
    /// When it entered that phase.
    pub since: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BuildPhase {
    /// The VM is yet to run.
    Starting,
    Running,
    /// The guest has said so. Its disk is yet to be copied to a base.
    Succeeded,
    /// The build has failed for this reason. The builder stays for the pause before the next.
    Failed(String),
}

/// What a builder's guest says of its build.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    /// Its agent has not answered.
    #[default]
    Silent,
    /// The credentials may not ask it, and another build would fare no better.
    Unheard,
    AtWork,
    Succeeded,
    /// The build has failed in this step.
    Failed(String),
}

/// What is known of a builder.
#[derive(Default)]
pub struct ObservedBuild<'a> {
    /// Whether any object still names the prepared image.
    pub is_needed: bool,
    pub has_requester: bool,
    /// Whether the VM is gone for good, or its node is down.
    pub is_lost: bool,
    /// The VM with its claim, if it was just seen to be the builder's.
    pub vm: Option<(&'a Claim, &'a Vm)>,
    pub verdict: Verdict,
    /// The tasks that the VM's node has run on it, newest first, if they were just read.
    pub tasks: Option<&'a [PastTask]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BuildStep {
    Wait,
    /// Read the VM and its tasks afresh.
    ReadTasks,
    Enter(BuildPhase),
    Fail(BuildFailure),
    /// Make the base from this disk.
    Publish(VolumeId),
    /// Delete the builder.
    End,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BuildFailure {
    #[error("its cloud-config failed in {0}")]
    Guest(String),
    #[error("the builder did not get to run in time")]
    NotStarted,
    #[error("it took longer than preparation.timeout")]
    Overdue,
    #[error(
        "the builder's guest agent never answered, so it may have no address, or no way to install qemu-guest-agent"
    )]
    NoAgent,
    #[error(
        "the builder was off before it had reported; it does that itself if it cannot install qemu-guest-agent"
    )]
    Stopped,
    #[error("the builder was started again or moved, so its disk may have a machine ID")]
    Disturbed,
    #[error("the builder's VM has gone, or its node is down")]
    Lost,
    #[error("the builder's disk was not copied in time")]
    NotPublished,
}

impl Build {
    /// The power that the VM is kept in. While it works, a stop must be seen and not undone.
    pub fn power(&self) -> Option<Power> {
        match self.phase {
            BuildPhase::Starting => Some(Power::Running),
            BuildPhase::Running => None,
            BuildPhase::Succeeded | BuildPhase::Failed(_) => Some(Power::Stopped),
        }
    }

    /// How long the next build waits if this one fails.
    pub fn pause(&self) -> Duration {
        FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.earlier_failures)).min(LONGEST_PAUSE)
    }
}

/// The next step of `build`, at the time `now`.
///
/// A disk is published only if its guest has said that the build succeeded, and has not booted since.
pub fn plan_build(build: &Build, seen: &ObservedBuild, now: u64) -> BuildStep {
    let age = now.saturating_sub(build.since);
    let is_overdue = age >= build.timeout_seconds;
    let power = seen.vm.map(|(_, vm)| vm.power);
    match &build.phase {
        _ if !seen.is_needed => BuildStep::End,
        // The requester's spec may be the cause, and whoever replaces it may have a better one.
        BuildPhase::Starting | BuildPhase::Failed(_) if !seen.has_requester => BuildStep::End,
        BuildPhase::Failed(_) if age >= build.pause().as_secs() => BuildStep::End,
        BuildPhase::Failed(_) => BuildStep::Wait,
        _ if seen.is_lost => BuildStep::Fail(BuildFailure::Lost),
        BuildPhase::Starting if power == Some(Power::Running) => {
            BuildStep::Enter(BuildPhase::Running)
        }
        BuildPhase::Starting if is_overdue => BuildStep::Fail(BuildFailure::NotStarted),
        BuildPhase::Starting => BuildStep::Wait,
        BuildPhase::Running => match &seen.verdict {
            _ if power == Some(Power::Stopped) => BuildStep::Fail(BuildFailure::Stopped),
            Verdict::Succeeded => BuildStep::Enter(BuildPhase::Succeeded),
            Verdict::Failed(step) => BuildStep::Fail(BuildFailure::Guest(step.clone())),
            Verdict::Silent if is_overdue => BuildStep::Fail(BuildFailure::NoAgent),
            Verdict::AtWork if is_overdue => BuildStep::Fail(BuildFailure::Overdue),
            Verdict::Silent | Verdict::Unheard | Verdict::AtWork => BuildStep::Wait,
        },
        // The guest's own timeout may be shorter than a copy takes.
        BuildPhase::Succeeded if is_overdue && age >= LONGEST_PAUSE.as_secs() => {
            BuildStep::Fail(BuildFailure::NotPublished)
        }
        BuildPhase::Succeeded => publish(seen),
    }
}

fn publish(seen: &ObservedBuild) -> BuildStep {
    let Some((claim, vm)) = seen.vm.filter(|(_, vm)| vm.power == Power::Stopped) else {
        return BuildStep::Wait;
    };
    let Some(tasks) = seen.tasks else { return BuildStep::ReadTasks };
    let disk = claim.root_disk_in(&vm.config).and_then(|key| vm.config.drive(&key)?.volume);
    match disk {
        Some(disk) if has_booted_once(tasks) => BuildStep::Publish(disk),
        _ => BuildStep::Fail(BuildFailure::Disturbed),
    }
}

/// Whether the VM was made on the node of these `tasks`, and has booted there exactly once.
fn has_booted_once(tasks: &[PastTask]) -> bool {
    let is_creation = |task: &PastTask| task.kind == "qmcreate" && !task.has_failed;
    let Some(creation) = tasks.iter().position(is_creation) else { return false };
    let later = tasks[..creation].iter().filter(|task| !task.has_failed);
    later.filter(|task| BOOTS.contains(&task.kind.as_str())).count() == 1
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build(phase: BuildPhase) -> Build {
        Build {
            recipe: "ab".into(),
            installation: "ours".into(),
            kubernetes_version: Some("v1.36.3".into()),
            requester: "ProxmoxMachine/ns/a".parse().unwrap(),
            timeout_seconds: 100,
            earlier_failures: 2,
            phase,
            since: 1000,
        }
    }

    fn wanted() -> ObservedBuild<'static> {
        ObservedBuild { is_needed: true, has_requester: true, ..ObservedBuild::default() }
    }

    #[test]
    fn only_the_guests_word_makes_a_build_succeed() {
        let step = |verdict, now| {
            plan_build(&build(BuildPhase::Running), &ObservedBuild { verdict, ..wanted() }, now)
        };
        assert_eq!(step(Verdict::Succeeded, 2000), BuildStep::Enter(BuildPhase::Succeeded));
        assert_eq!(step(Verdict::AtWork, 1099), BuildStep::Wait);
        assert_eq!(step(Verdict::AtWork, 1100), BuildStep::Fail(BuildFailure::Overdue));
        assert_eq!(step(Verdict::Silent, 1100), BuildStep::Fail(BuildFailure::NoAgent));
    }

    #[test]
    fn a_failed_builder_goes_after_its_pause_or_with_its_requester() {
        let failed = build(BuildPhase::Failed("why".into()));
        assert_eq!(plan_build(&failed, &wanted(), 1239), BuildStep::Wait);
        assert_eq!(plan_build(&failed, &wanted(), 1240), BuildStep::End);
        let alone = ObservedBuild { has_requester: false, ..wanted() };
        assert_eq!(plan_build(&failed, &alone, 1000), BuildStep::End);
        assert_eq!(plan_build(&build(BuildPhase::Running), &alone, 1000), BuildStep::Wait);
        assert_eq!(Build { earlier_failures: u32::MAX, ..failed }.pause(), LONGEST_PAUSE);
    }

    #[test]
    fn the_boots_of_an_earlier_vm_and_failed_starts_do_not_count() {
        let has_booted_once = |kinds: &str| {
            let task = |kind: &str| PastTask {
                kind: kind.trim_start_matches('!').to_owned(),
                has_failed: kind.starts_with('!'),
                is_ours: true,
            };
            has_booted_once(&Vec::from_iter(kinds.split(' ').map(task)))
        };
        assert!(has_booted_once("qmshutdown qmstart !qmstart qmcreate qmdestroy qmstart qmcreate"));
        assert!(!has_booted_once("qmstop qmstart qmshutdown qmstart qmcreate"));
        assert!(!has_booted_once("qmshutdown qmreset qmstart qmcreate"));
        assert!(!has_booted_once("qmstop qmstart"), "it has come from another node");
    }

    /// Users have stored this format. Never change it here: add the next one beside it.
    #[test]
    fn format_1_of_a_build_opens_whole() {
        let stored = json!({
            "recipe": "ab", "installation": "ours", "kubernetesVersion": "v1.36.3",
            "requester": "ProxmoxMachine/ns/a", "timeoutSeconds": 100, "earlierFailures": 2,
            "phase": {"Failed": "why"}, "since": 1000,
        });
        assert_eq!(json!(build(BuildPhase::Failed("why".into()))), stored);
        assert_eq!(
            serde_json::from_value(stored).ok(),
            Some(build(BuildPhase::Failed("why".into())))
        );
    }
}
