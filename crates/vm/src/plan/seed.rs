//! The steps that keep a seed where its VM needs it, and nowhere once it does not.

use crate::{Claim, Observed, Obstacle, SeedFile, SeedForm, SeedState, Step, Vm, Write};

/// `None` once the VM, wherever it is, would find its seed.
pub fn store_seed(claim: &Claim, seen: &Observed) -> Option<Step> {
    let form = claim.seed_form()?;
    // An ISO on local storage keeps its VM from migrating. Snippets do not.
    let moves = seen.vm.as_ref().filter(|_| form != SeedForm::Iso);
    let node = moves.map_or(&claim.node, |vm| &vm.node);
    if claim.seed_nodes().all(|known| known != node) {
        let mut claim = claim.clone();
        claim.seed.as_mut()?.copies.push(node.clone());
        return Some(Step::Record(claim.into()));
    }
    Some(match form {
        _ if seen.seed == SeedState::Stored => return None,
        // Only CAPPX could render it.
        SeedForm::Cappx => {
            let file = SeedFile { node: node.clone(), volume: claim.seed_volumes().pop()? };
            Step::Blocked(Obstacle::SnippetMissing(file))
        }
        // A write that lands late would get into the draft of the next.
        SeedForm::Snippets if seen.in_flight => Step::Blocked(Obstacle::InDoubt),
        _ => Step::Write(Write::UploadSeed(node.clone())),
    })
}

/// `making`, after the seed; or beside it for a clone, which gets its drives only later.
pub fn with_seed(making: Step, claim: &Claim, seen: &Observed) -> Step {
    match (making, store_seed(claim, seen)) {
        (Step::Write(clone @ Write::Clone { .. }), Some(Step::Write(upload))) => {
            Step::Both([clone, upload].into())
        }
        (making, first) => first.unwrap_or(making),
    }
}

/// Snippets follow a VM that still uses them, and are put back if they go missing.
pub fn keep_seed(claim: &Claim, seen: &Observed, vm: &Vm) -> Option<Step> {
    let uses_snippets =
        claim.seed_form() != Some(SeedForm::Iso) && claim.is_seed_attached(&vm.config);
    uses_snippets.then(|| store_seed(claim, seen)).flatten()
}

/// Detaches before deleting: a VM whose ISO or snippet is missing does not start.
pub fn retire_seed(claim: &Claim, seen: &Observed, vm: &Vm) -> Step {
    let detach = claim.detach_seed(&vm.config).map(Step::configure);
    (detach.or_else(|| remove_seed(claim, seen)))
        .unwrap_or_else(|| Step::amend(claim, |claim| claim.seed = None))
}

/// `None` once the seed is gone, and no request of ours can still bring a seed or a VM back.
pub fn remove_seed(claim: &Claim, seen: &Observed) -> Option<Step> {
    if seen.in_doubt {
        return Some(Step::Blocked(Obstacle::InDoubt));
    }
    let mut files = claim.seed_files().into_iter().filter(|_| seen.seed != SeedState::Absent);
    let left = files.find(|file| !seen.seed_files_gone.contains(file))?;
    Some(Step::Write(Write::DeleteSeed(left)))
}
