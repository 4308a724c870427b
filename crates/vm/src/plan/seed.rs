//! The steps that keep a seed where its VM needs it, and nowhere once it does not.

use crate::{
    BlockReason, Claim, Desired, History, Observed, SeedFile, SeedForm, SeedRecord, SeedState,
    Step, Vm, Write, seed::has_seed_disk,
};

/// The step that stores the seed, or `None` once the VM, wherever it is, would find it.
pub fn store_seed(claim: &Claim, seen: &Observed, history: &History) -> Option<Step> {
    let form = claim.seed_form()?;
    let vm = seen.vm.as_ref().filter(|vm| vm.config.uuid() == Some(claim.uuid));
    if form == SeedForm::Disk && vm.is_some_and(|vm| has_seed_disk(&vm.config)) {
        return None;
    }
    // An ISO on local storage keeps its VM from migrating. Snippets do not.
    let moves = seen.vm.as_ref().filter(|_| form != SeedForm::Iso);
    let node = moves.map_or(&claim.node, |vm| &vm.node);
    if claim.seed_nodes().all(|known| known != node) {
        let mut claim = claim.clone();
        claim.seed.as_mut()?.copies.push(node.clone());
        return Some(Step::Record(claim.into()));
    }
    Some(match form {
        _ if history.seed == SeedState::Stored => return None,
        // Only CAPPX could render it.
        SeedForm::Cappx => {
            let file = SeedFile { node: node.clone(), volume: claim.seed_volumes().pop()? };
            Step::Blocked(BlockReason::SnippetMissing(file))
        }
        // A write that lands late would get into the draft of the next.
        SeedForm::Snippets if history.has_write_in_flight => {
            Step::Blocked(BlockReason::UnconfirmedWrite)
        }
        _ => Step::Write(Write::UploadSeed(node.clone())),
    })
}

/// `create`, after the seed; or beside it for a clone, which gets its drives only later.
pub fn with_seed(create: Step, claim: &Claim, seen: &Observed, history: &History) -> Step {
    match (create, store_seed(claim, seen, history)) {
        (Step::Write(clone @ Write::Clone { .. }), Some(Step::Write(upload))) => {
            Step::Both([clone, upload].into())
        }
        (create, first) => first.unwrap_or(create),
    }
}

/// Snippets follow a VM that still uses them, and are put back if they go missing. A seed that has
/// gone is taken out of a VM that names it again, as after a restore: it would not start.
pub fn maintain_seed(claim: &Claim, seen: &Observed, history: &History, vm: &Vm) -> Option<Step> {
    let Some(form) = claim.seed_form() else {
        let gone = claim.seed_found_in(&vm.config, true).filter(|it| it.form != SeedForm::Cappx);
        return Claim { seed: gone, ..claim.clone() }.detach_seed(&vm.config).map(Step::configure);
    };
    if form.is_snippet() && claim.is_seed_attached(&vm.config) {
        return store_seed(claim, seen, history);
    }
    None
}

/// Makes the VM independent of its seed's files, and deletes them. A guest that reads its seed at
/// every boot then gets a seed disk, with no user-data and so no secret. `None` if the files stay.
pub fn retire_seed(
    want: &Desired,
    claim: &Claim,
    seen: &Observed,
    history: &History,
    vm: &Vm,
) -> Option<Step> {
    let seed = claim.seed.as_ref().filter(|_| want.goal.retires_seed(claim, history.has_booted))?;
    let mut next = None;
    if !has_seed_disk(&vm.config) {
        if seed.form == SeedForm::Disk {
            return Some(match import_seed(claim, vm) {
                import @ Step::Write(_) => store_seed(claim, seen, history).unwrap_or(import),
                blocked => blocked,
            });
        }
        if !(seed.removable || want.seed_removable) {
            next = Some(SeedRecord::new(seen.seed_disk_storage.clone()?, SeedForm::Disk, false));
        }
    }
    // A VM whose ISO or snippet is missing does not start, so that is detached first.
    if let Some(detach) = claim.detach_seed(&vm.config) {
        return Some(Step::configure(detach));
    }
    remove_seed(claim, history).or_else(|| {
        Some(Step::amend(claim, |claim| {
            if next.is_some() {
                claim.node = vm.node.clone();
            }
            claim.seed = next;
        }))
    })
}

fn import_seed(claim: &Claim, vm: &Vm) -> Step {
    let Some(root) = vm.config.boot_disk().and_then(|disk| disk.volume) else {
        return Step::Blocked(BlockReason::Malformed(
            "it has no root disk; attach that again".into(),
        ));
    };
    match claim.seed_disk(&root.storage, |key| vm.config.get(key).is_none()) {
        Ok(drive) => Step::Write(Write::ImportSeed(drive)),
        Err(invalid) => Step::Blocked(BlockReason::Malformed(invalid.to_string())),
    }
}

/// The next step that removes the seed, or `None` once it is gone, and no request of ours can still
/// bring a seed or a VM back.
pub fn remove_seed(claim: &Claim, history: &History) -> Option<Step> {
    if history.has_unconfirmed_write {
        return Some(Step::Blocked(BlockReason::UnconfirmedWrite));
    }
    let mut files = claim.seed_files().into_iter().filter(|_| history.seed != SeedState::Absent);
    let left = files.find(|file| !history.seed_files_gone.contains(file))?;
    Some(Step::Write(Write::DeleteSeed(left)))
}
