//! Places machines on a copy of the cluster, with the scheduler that the manager has.

use capve_scheduler::{NoFit, Placement, Reservation, Scheduler, Snapshot};

use crate::MachineSet;

/// Where one machine would go.
#[derive(Clone, Debug)]
pub struct PlannedPlacement<'a> {
    pub set: &'a MachineSet,
    /// The machine's number in its set, from 1.
    pub number: u32,
    /// The place, and why its node won.
    pub place: Result<(Placement, String), NoFit>,
}

/// Places every replica in turn, and adds their load to `snapshot`. A set ends at its first machine
/// that does not fit: the others would not either.
pub fn dry_run<'a>(
    scheduler: &Scheduler,
    snapshot: &mut Snapshot,
    sets: &'a [MachineSet],
) -> Vec<PlannedPlacement<'a>> {
    let mut placements = Vec::new();
    for set in sets {
        let request = &set.new_vm.request;
        for number in 1..=set.replicas {
            let seed = placements.len() as u64;
            let place = scheduler.explain(request, snapshot, seed);
            if let Ok((placement, _)) = &place {
                snapshot.admit(&Reservation::new(request, placement));
            }
            let fits = place.is_ok();
            placements.push(PlannedPlacement { set, number, place });
            if !fits {
                break;
            }
        }
    }
    placements
}
