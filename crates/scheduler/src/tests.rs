use std::{collections::BTreeSet, fmt::Debug, str::FromStr};

use capve_proxmox::{ByteSize, Content, VmId};

use super::*;

pub fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn size(cpus: u64, gib: u32) -> Resources {
    Resources { cpus, memory: ByteSize::gib(gib) }
}

pub fn storage(id: &str, content: &[Content], free_gib: u64) -> Storage {
    Storage {
        id: parse(id),
        active: true,
        shared: false,
        kind: Default::default(),
        is_thick: true,
        content: content.iter().copied().collect(),
        free_bytes: Some(free_gib << 30),
        promised_bytes: 0,
        privileges: Purpose::ALL.iter().flat_map(|purpose| purpose.privileges()).copied().collect(),
    }
}

fn load(size: Resources) -> Load {
    let mut load = Load::default();
    load.committed = size;
    load
}

/// Nodes `pve1` and up, each with 16 CPUs and 64 GiB, of which `committed` is taken.
pub fn cluster(committed: &[Resources]) -> Snapshot {
    let nodes = committed.iter().zip(1..).map(|(committed, number)| Node {
        name: parse(&format!("pve{number}")),
        unavailable: None,
        is_failing: false,
        arch: Default::default(),
        disabled_storages: Vec::new(),
        capacity: size(16, 64),
        load: load(*committed),
        devices: Devices::new(),
        storages: vec![
            storage("local", &[Content::Import, Content::Iso], 9),
            storage("lvm", &[Content::Images], 9),
        ],
        bridges: Some(["vmbr0".to_owned()].into()),
    });
    Snapshot { nodes: nodes.collect(), ..Snapshot::default() }
}

fn idle(nodes: usize) -> Snapshot {
    cluster(&vec![Resources::default(); nodes])
}

fn request(constraints: Constraints) -> Request {
    Request {
        size: size(2, 4),
        bridges: ["vmbr0".into()].into(),
        constraints,
        ..Request::default()
    }
}

fn place(constraints: Constraints, snapshot: &Snapshot) -> Result<Placement, NoFit> {
    Scheduler::default().place(&request(constraints), snapshot, 7)
}

fn configured(yaml: &str) -> Result<Scheduler, ConfigError> {
    Scheduler::new(&yaml.parse()?)
}

#[test]
fn the_least_loaded_node_wins() {
    let snapshot = cluster(&[size(8, 8), size(2, 4), size(2, 32)]);
    assert_eq!(place(Constraints::default(), &snapshot).unwrap().node, parse("pve2"));
}

/// Places one more VM of `generation`, and returns the index of its node.
fn grow(snapshot: &mut Snapshot, generation: &str) -> usize {
    let mut request = request(Constraints::default());
    request.affinity.set =
        Some(Set { name: "md".into(), generation: generation.into(), is_control_plane: false });
    let placement = Scheduler::default().place(&request, snapshot, 7).unwrap();
    snapshot.admit(&Reservation::new(&request, &placement));
    snapshot.nodes.iter().position(|node| node.name == placement.node).unwrap()
}

#[test]
fn a_set_spreads_before_load_counts_and_from_two_each_on_by_the_hosts_size() {
    let mut snapshot = cluster(&[size(2, 4), size(40, 40)]);
    snapshot.nodes[0].capacity = size(32, 128);
    let mut counts = [0, 0];
    for expected in [[2, 2], [5, 3], [8, 4]] {
        (0..4).for_each(|_| counts[grow(&mut snapshot, "")] += 1);
        assert_eq!(counts, expected);
    }
}

#[test]
fn a_new_generation_spreads_by_itself_and_of_equals_avoids_the_old() {
    let mut snapshot = cluster(&[size(0, 0), size(0, 0), size(40, 40)]);
    assert_eq!([(); 2].map(|()| grow(&mut snapshot, "old")), [0, 1]);
    assert_eq!([(); 3].map(|()| grow(&mut snapshot, "new")), [2, 0, 1]);
}

#[test]
fn having_the_image_decides_only_among_equals() {
    let request = Request { warm_nodes: [parse("pve2")].into(), ..request(Constraints::default()) };
    for (load, expected) in [(size(0, 0), "pve2"), (size(1, 1), "pve1")] {
        let placed = Scheduler::default().place(&request, &cluster(&[size(0, 0), load]), 7);
        assert_eq!(placed.unwrap().node, parse(expected));
    }
}

#[test]
fn a_named_node_or_a_regex_limits_the_choice() {
    let named = Constraints { node: Some(parse("pve3")), ..Constraints::default() };
    assert_eq!(place(named, &idle(3)).unwrap().node, parse("pve3"));
    let matching = Constraints { node_regex: Some(parse("e[23]")), ..Constraints::default() };
    assert_eq!(place(matching, &idle(3)).unwrap().node, parse("pve2"));
}

#[test]
fn no_fit_gives_each_nodes_reason() {
    let mut snapshot =
        cluster(&[size(0, 0), size(63, 0), size(0, 61), size(0, 0), size(0, 0), size(0, 0)]);
    snapshot.nodes[0].unavailable = Some(Rejection::Offline);
    snapshot.nodes[3].bridges = Some(BTreeSet::new());
    snapshot.nodes[4].storages[1].active = false;
    snapshot.nodes[5].unavailable = Some(Rejection::Offline);
    assert_eq!(
        place(Constraints::default(), &snapshot).unwrap_err().to_string(),
        "no node fits: [pve1, pve6] offline. \
         [pve2] 2 more vCPUs would exceed 64 (63 are taken). \
         [pve3] has 3072 MiB of memory left, not 4096 MiB. \
         [pve4] has no bridge vmbr0, or the credentials lack SDN.Use on it. \
         [pve5] storage lvm is not active"
    );
}

#[test]
fn an_unset_storage_is_the_usable_one_with_most_room_and_files_prefer_shared() {
    let mut node = idle(1).nodes.remove(0);
    node.storages.extend([
        storage("big", &[Content::Images], 50),
        Storage { active: false, ..storage("down", &[Content::Images], 99) },
        Storage { shared: true, ..storage("nfs", &[Content::Images, Content::Import], 1) },
        Storage {
            privileges: ["Datastore.AllocateTemplate"].into(),
            ..storage("isos", &[Content::Iso], 99)
        },
    ]);
    let expected = Storages { disk: parse("big"), image: parse("nfs"), seed: parse("local") };
    assert_eq!(StorageRequest::default().resolve(&node, &Limits::default()), Ok(expected));

    let named = |seed| {
        StorageRequest { seed: Some(parse(seed)), ..StorageRequest::default() }
            .resolve(&node, &Limits::default())
    };
    assert_eq!(
        named("isos"),
        Err(Rejection::StoragePrivilege(parse("isos"), "Datastore.Allocate"))
    );
    assert_eq!(named("big"), Err(Rejection::StorageContent(parse("big"), Content::Iso)));
    assert_eq!(named("typo"), Err(Rejection::NoSuchStorage(parse("typo"))));
}

#[test]
fn a_range_or_regex_takes_its_lowest_free_vmid_but_never_9999() {
    let snapshot = Snapshot { taken: ["120", "9998"].map(parse::<VmId>).into(), ..idle(1) };
    let choose = |range: Option<&str>, regex: Option<&str>| {
        let constraints = Constraints {
            vmid_range: range.map(parse),
            vmid_regex: regex.map(parse),
            ..Constraints::default()
        };
        place(constraints, &snapshot).map(|placement| placement.vmid.get())
    };
    assert_eq!(choose(Some("120-150"), None), Ok(121));
    assert_eq!(choose(None, Some("(12[0-9]|130)")), Ok(121));
    assert_eq!(choose(Some("200-300"), Some("5$")), Ok(205));
    assert_eq!(choose(Some("9998-10001"), None), Ok(10000));
    assert_eq!(choose(Some("9998-9999"), None), Err(NoFit::VmId("in 9998-9999".into())));
}

#[test]
fn a_pinned_vmid_waits_until_it_is_free() {
    let pinned = || Constraints {
        vmid: Some(parse("120")),
        vmid_range: Some(parse("200-300")),
        ..Constraints::default()
    };
    assert_eq!(place(pinned(), &idle(1)).unwrap().vmid, parse("120"));
    let snapshot = Snapshot { taken: [parse("120")].into(), ..idle(1) };
    assert_eq!(place(pinned(), &snapshot), Err(NoFit::VmId("120".into())));
}

#[test]
fn bad_constraints_are_refused() {
    for range in ["100", "150-100", "1-99", "a-b", "100-150-200", ""] {
        assert!(range.parse::<VmIdRange>().is_err(), "{range}");
    }
    for regex in ["(", "(a{1000}){1000}", &"a".repeat(1025)] {
        assert!(regex.parse::<Pattern>().is_err(), "{regex}");
    }
}

#[test]
fn a_placement_is_upheld_until_the_request_or_the_node_changes() {
    let (scheduler, request, mut snapshot) =
        (Scheduler::default(), request(Constraints::default()), idle(2));
    let earlier = scheduler.place(&request, &snapshot, 7).unwrap();
    snapshot.nodes[0].storages.push(storage("roomier", &[Content::Images], 99));
    snapshot.nodes[0].load = load(size(64, 64));
    snapshot.nodes[0].storages[0].free_bytes = Some(0);
    assert!(scheduler.still_fits(&request, &snapshot.nodes[0], &earlier));

    let storages = StorageRequest { disk: Some(parse("roomier")), ..StorageRequest::default() };
    assert!(!scheduler.still_fits(
        &Request { storages, ..request.clone() },
        &snapshot.nodes[0],
        &earlier
    ));
    snapshot.nodes[0].bridges = Some(BTreeSet::new());
    assert!(!scheduler.still_fits(&request, &snapshot.nodes[0], &earlier));
}

#[test]
fn the_config_file_turns_plugins_off_and_on() {
    let (request, full) = (request(Constraints::default()), cluster(&[size(0, 64)]));
    assert!(configured("").unwrap().place(&request, &full, 0).is_err());
    let lax = "\u{feff}filters:\r\n  MemoryOvercommit: {enable: false}\r\nscores:\r\n";
    assert!(configured(lax).unwrap().place(&request, &full, 0).is_ok());

    let winners = |yaml| {
        let scheduler = configured(yaml).unwrap();
        (0..30)
            .map(|seed| scheduler.place(&request, &idle(3), seed).unwrap().node)
            .collect::<BTreeSet<_>>()
            .len()
    };
    assert_eq!(winners("# nothing\n"), 1);
    assert_eq!(winners("scores: {Random: {enable: true}}"), 3);
}

#[test]
fn a_misspelt_plugin_is_named_with_the_right_ones() {
    let error = configured("vmids: {Rang: {enable: false}}").err().unwrap();
    assert_eq!(error.to_string(), r#"vmids has no plugin "Rang"; it has Range, Regex"#);
    assert!(configured("filter: {}").is_err());
}
