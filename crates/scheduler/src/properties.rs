//! The scheduler against a plain restatement of its rules, on random clusters.

use capve_proxmox::{ByteSize, Content, StorageKind};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use crate::{
    tests::{cluster, parse, size, storage},
    *,
};

const GROUPS: [&str; 2] = ["a", "b"];
/// The storages: a thick and a thin one on each node, and a thin one that all nodes share.
const STORAGES: [&str; 3] = ["thick", "thin", "shared"];

#[derive(Clone, Debug)]
struct Host {
    cpus: u64,
    gib: u64,
    free: [u64; 2],
    is_up: bool,
    has_bridge: bool,
}

#[derive(Clone, Debug)]
struct Vm {
    cpus: u64,
    gib: u64,
    disk: u64,
    /// The index in `STORAGES` of the storage that the VM names, if any.
    storage: Option<usize>,
    /// The VM's rule in each group that it is in, if it has one, as (together, required).
    groups: [Option<Option<(bool, bool)>>; 2],
    /// The hosts that the VM may be placed on, one bit for each.
    hosts: u8,
}

#[derive(Clone, Debug)]
struct World {
    hosts: Vec<Host>,
    shared_free: u64,
    /// The overcommit ratios of CPU, memory and storage, in halves.
    ratios: [u64; 3],
    reserve: u64,
    /// The VMs that have been placed, each with its host and storage.
    placed: Vec<(Vm, usize, usize)>,
}

fn worlds() -> impl Strategy<Value = World> {
    let mostly = || prop::bool::weighted(0.9);
    let host = (4..12u64, 12..40u64, [0..90u64, 0..60u64], mostly(), mostly()).prop_map(
        |(cpus, gib, free, is_up, has_bridge)| Host { cpus, gib, free, is_up, has_bridge },
    );
    (vec(host, 1..5), 0..80u64, [1..6u64, 1..4u64, 2..6u64], 0..8u64).prop_map(
        |(hosts, shared_free, ratios, reserve)| World {
            hosts,
            shared_free,
            ratios,
            reserve,
            placed: Vec::new(),
        },
    )
}

fn vms() -> impl Strategy<Value = Vm> {
    let hosts = prop_oneof![Just(u8::MAX), any::<u8>()];
    (
        1..6u64,
        1..12u64,
        1..50u64,
        prop::option::of(0..3usize),
        any::<[Option<Option<(bool, bool)>>; 2]>(),
        hosts,
    )
        .prop_map(|(cpus, gib, disk, storage, groups, hosts)| Vm {
            cpus,
            gib,
            disk,
            storage,
            groups,
            hosts,
        })
}

impl World {
    fn snapshot(&self) -> Snapshot {
        let mut snapshot = cluster(&vec![Resources::default(); self.hosts.len()]);
        for (node, host) in snapshot.nodes.iter_mut().zip(&self.hosts) {
            let disks = |id, free| storage(id, &[Content::Images], free);
            node.capacity = size(host.cpus, host.gib as u32);
            node.unavailable = (!host.is_up).then_some(Rejection::Maintenance);
            node.bridges = Some(host.has_bridge.then(|| "vmbr0".to_owned()).into_iter().collect());
            node.storages.truncate(1);
            node.storages.extend([
                disks("thick", host.free[0]),
                Storage {
                    kind: StorageKind::LvmThin,
                    is_thick: false,
                    ..disks("thin", host.free[1])
                },
                Storage {
                    kind: StorageKind::Snapshots,
                    is_thick: false,
                    shared: true,
                    ..disks("shared", self.shared_free)
                },
            ]);
        }
        snapshot
    }

    fn request(&self, vm: &Vm) -> Request {
        let mut request = Request { size: size(vm.cpus, vm.gib as u32), ..Request::default() };
        request.bridges.insert("vmbr0".into());
        request.storages.disk = vm.storage.map(|index| parse(STORAGES[index]));
        request.storages.disks.push(DiskRequest {
            storage: None,
            size: ByteSize(vm.disk << 30),
            needs_file: false,
        });
        let hosts = (0..8).filter(|host| vm.hosts >> host & 1 == 1);
        let names = Vec::from_iter(hosts.map(|host| format!("pve{}", host + 1)));
        request.constraints.node_lists.push(NodeList::new("its list", &names));
        for (group, rule) in GROUPS.into_iter().zip(vm.groups) {
            request.affinity.tags.extend(rule.map(|_| group.to_owned()));
            request.affinity.rules.extend(rule.flatten().map(|(together, required)| GroupRule {
                group: group.into(),
                together,
                required,
            }));
        }
        request.affinity.set =
            Some(Set { name: "md".into(), generation: String::new(), is_control_plane: false });
        let [cpu_overcommit, memory_overcommit, storage_overcommit] =
            self.ratios.map(|halves| halves as f64 / 2.0);
        let reserved_memory = ByteSize(self.reserve << 30);
        request.limits =
            Limits { cpu_overcommit, memory_overcommit, storage_overcommit, reserved_memory };
        request
    }

    fn allows(&self, vm: &Vm, at: usize, on: usize) -> bool {
        let (host, [cpu_ratio, memory_ratio, thin_ratio]) = (&self.hosts[at], self.ratios);
        let here =
            || self.placed.iter().filter(|(_, host, _)| *host == at).map(|(other, ..)| other);
        let neighbours = self
            .placed
            .iter()
            .filter(|(_, host, storage)| *storage == on && (*host == at || on == 2));
        let disks = vm.disk + neighbours.map(|(other, ..)| other.disk).sum::<u64>();
        let room = [2 * host.free[0], thin_ratio * host.free[1], thin_ratio * self.shared_free][on];
        let keeps_rules = (0..GROUPS.len()).all(|group| {
            let is_member = |other: &Vm| other.groups[group].is_some();
            let shuns = |other: &Vm| other.groups[group] == Some(Some((false, true)));
            let clashes = here()
                .any(|other| is_member(vm) && is_member(other) && (shuns(vm) || shuns(other)));
            let is_astray = vm.groups[group] == Some(Some((true, true)))
                && self.placed.iter().any(|(other, ..)| is_member(other))
                && !here().any(is_member);
            !clashes && !is_astray
        });
        host.is_up
            && host.has_bridge
            && vm.hosts >> at & 1 == 1
            && vm.storage.is_none_or(|named| named == on)
            && vm.cpus <= host.cpus
            && 2 * (vm.cpus + here().map(|other| other.cpus).sum::<u64>()) <= cpu_ratio * host.cpus
            && 2 * (vm.gib + here().map(|other| other.gib).sum::<u64>())
                <= memory_ratio * (host.gib - self.reserve)
            && 2 * disks <= room
            && keeps_rules
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn each_vm_gets_an_allowed_place_if_there_is_one_and_always_the_same(
        mut world in worlds(),
        vms in vec(vms(), 1..12),
        seed: u64,
    ) {
        let (scheduler, mut snapshot) = (Scheduler::default(), world.snapshot());
        for vm in vms {
            let request = world.request(&vm);
            let placed = scheduler.place(&request, &snapshot, seed);
            let mut reversed = snapshot.clone();
            reversed.nodes.reverse();
            prop_assert_eq!(placed.clone().ok(), scheduler.place(&request, &reversed, seed).ok());
            let Ok(placement) = placed else {
                let mut places = (0..world.hosts.len()).flat_map(|at| (0..3).map(move |on| (at, on)));
                prop_assert_eq!(places.find(|(at, on)| world.allows(&vm, *at, *on)), None);
                continue;
            };
            let at = snapshot.nodes.iter().position(|node| node.name == placement.node).unwrap();
            let on = STORAGES.iter().position(|id| *id == placement.storages.disk.as_str()).unwrap();
            prop_assert!(world.allows(&vm, at, on));
            prop_assert!(DEFAULT_VMIDS.contains(&placement.vmid.get()) && !snapshot.taken.contains(&placement.vmid));
            snapshot.admit(&Reservation::new(&request, &placement));
            world.placed.push((vm, at, on));
        }
    }
}
