//! Which steps may rest on an assumption in place of a read.

use crate::{Assumption, Evidence, Observed, Read, Step, Write};

/// `step`, or a fresh read if it could do harm were an assumption of `evidence` wrong.
pub fn unless_assumed(step: Step, evidence: &Evidence) -> Step {
    match evidence {
        Evidence::Assumed(seen, all) if !all.iter().all(|it| is_harmless(&step, *it, seen)) => {
            Step::Read(Read::Vm)
        }
        _ => step,
    }
}

/// Whether `step` does no harm if `assumption` is wrong. A step that is not listed gets a read.
fn is_harmless(step: &Step, assumption: Assumption, seen: &Observed) -> bool {
    match assumption {
        // On a VMID that has been taken since, a create or a clone only fails.
        Assumption::VmidIsFree => matches!(
            step,
            Step::PrepareSource
                | Step::RequestQuota(_)
                | Step::Record(_)
                | Step::Blocked(_)
                | Step::Both(_)
                | Step::Write(Write::UploadSeed(_) | Write::Create(_) | Write::Clone { .. })
        ),
        // The VM has its identity and its seed, so it can be set up further while it runs.
        Assumption::VmIsOff => matches!(
            step,
            Step::Record(_)
                | Step::Blocked(_)
                | Step::Write(
                    Write::Configure(_)
                        | Write::Resize(..)
                        | Write::AttachKept(_)
                        | Write::UploadSeed(_)
                        | Write::Start
                )
        ),
        // A seed goes whatever the power is, and the site's poll shows a VM that has stopped.
        Assumption::VmRuns if seen.vm.is_none() => false,
        Assumption::VmRuns => matches!(
            step,
            Step::Record(_)
                | Step::Settled
                | Step::Write(Write::Configure(_) | Write::DeleteSeed(_))
        ),
        // A resize fails unless the VM's config is still as it was read.
        Assumption::VmIsUnchanged => matches!(step, Step::Settled | Step::Write(Write::Resize(..))),
    }
}
