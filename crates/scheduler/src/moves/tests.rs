use std::collections::BTreeSet;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::{
    Affinity, GroupRule, NodeList, Resources, Set,
    tests::{cluster, parse, size},
};

fn vm(node: usize, affinity: Affinity) -> MovableVm {
    MovableVm {
        node: parse(&format!("pve{node}")),
        footprint: Footprint { size: size(1, 2), affinity, ..Footprint::default() },
        constraints: Constraints::default(),
        limits: Limits::default(),
        volumes: Vec::new(),
        barred: BTreeMap::new(),
    }
}

fn worker(node: usize) -> MovableVm {
    let set = Set { name: "md".into(), generation: String::new(), is_control_plane: false };
    vm(node, Affinity { set: Some(set), ..Affinity::default() })
}

fn member(node: usize, together: bool) -> MovableVm {
    let rules = vec![GroupRule { group: "g".into(), together, required: true }];
    vm(node, Affinity { set: None, tags: BTreeSet::from(["g".into()]), rules })
}

fn holding(committed: &[Resources], vms: &[MovableVm]) -> Snapshot {
    let mut snapshot = cluster(committed);
    vms.iter().for_each(|vm| snapshot.admit_move(&vm.node, &vm.footprint, &[]));
    snapshot
}

fn drain(committed: &[Resources], vms: &[MovableVm]) -> Vec<String> {
    let targets = Scheduler::default().plan_drain(holding(committed, vms), vms);
    targets
        .iter()
        .map(|it| it.as_ref().map_or_else(NoFit::to_string, NodeName::to_string))
        .collect()
}

fn rebalance(nodes: usize, vms: &[MovableVm]) -> Rebalance {
    Scheduler::default().plan_rebalance(holding(&vec![size(0, 0); nodes], vms), vms)
}

#[test]
fn a_drain_spreads_a_set_and_counts_the_room_that_it_has_given_out() {
    let workers = [worker(1), worker(1), worker(1)];
    let targets = drain(&[size(0, 0), size(0, 62), size(0, 62)], &workers);
    assert_eq!(targets[..2], ["pve2", "pve3"]);
    assert!(targets[2].contains("[pve2, pve3] has 0 MiB of memory left"), "{targets:?}");

    let big = MovableVm { volumes: vec![(parse("lvm"), ByteSize::gib(5))], ..worker(1) };
    let targets = drain(&[size(0, 0); 2], &[big.clone(), big]);
    assert!(
        targets[0] == "pve2" && targets[1].contains("storage lvm has room for 4096"),
        "{targets:?}"
    );
}

#[test]
fn a_drain_keeps_to_domains_bars_and_required_rules() {
    let idle = [size(0, 0); 3];
    let mut confined = worker(1);
    confined.constraints.node_lists.push(NodeList::new("a", &["pve1".into(), "pve3".into()]));
    assert_eq!(drain(&idle, &[confined.clone()]), ["pve3"]);
    confined.barred.insert(parse("pve3"), Rejection::Barred("no".into()));
    assert_eq!(drain(&idle, &[confined]), ["no node fits: [pve2] not in a. [pve3] no"]);

    assert_eq!(drain(&idle, &[member(1, false), member(1, false)]), ["pve2", "pve3"]);
    let room_for_one = [size(0, 0), size(0, 62), size(40, 0)];
    assert_eq!(drain(&room_for_one, &[member(1, true), member(1, true)]), ["pve3", "pve3"]);
}

#[test]
fn a_rule_is_mended_by_the_one_vm_that_can_mend_it() {
    let stacked = [member(1, false), member(1, false), member(2, false)];
    assert_eq!(rebalance(3, &stacked).moves, [(0, parse("pve3"))]);
    let split = [member(1, true), member(1, true), member(2, true)];
    assert_eq!(rebalance(3, &split).moves, [(2, parse("pve1"))]);

    let mut pinned = stacked.clone();
    pinned[0].barred.insert(parse("pve3"), Rejection::Barred("no".into()));
    assert_eq!(
        rebalance(3, &pinned),
        Rebalance { moves: vec![(1, parse("pve3"))], stuck: Vec::new() }
    );
    let crowded = rebalance(2, &stacked);
    assert_eq!((crowded.moves.len(), crowded.stuck.len()), (0, 2));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(200) })]

    #[test]
    fn a_set_ends_evenly_spread_with_the_fewest_moves(counts in prop::collection::vec(0usize..7, 2..6)) {
        let on_node = |(index, count): (usize, &usize)| vec![worker(index + 1); *count];
        let mut vms = Vec::from_iter(counts.iter().enumerate().flat_map(on_node));
        let plan = rebalance(counts.len(), &vms);

        // The nodes that have the most keep the remainder.
        let mut sorted = counts.clone();
        sorted.sort_by_key(|count| Reverse(*count));
        let share = |rank: usize| vms.len() / counts.len() + usize::from(rank < vms.len() % counts.len());
        let fewest: usize = sorted.iter().enumerate().map(|(rank, it)| it.saturating_sub(share(rank))).sum();
        prop_assert_eq!(plan.moves.len(), fewest);

        for (index, target) in plan.moves {
            vms[index].node = target;
        }
        prop_assert_eq!(rebalance(counts.len(), &vms), Rebalance::default());
    }
}
