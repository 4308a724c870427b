//! What must be true after any run, judged from the simulator's side.

use std::collections::BTreeSet;

use capve_driver::Progress;
use capve_e2e::proxmox::{Proxmox, TOKEN_ID};
use capve_simulator::VmSummary;
use capve_vm::{BlockReason, Claim};

use crate::support::{
    bases_and_vms, disks_and_seeds,
    driver_harness::{DriverHarness, Machine},
    writes,
};

/// What has become of one machine.
pub struct ExpectedState {
    /// Its last claim, if it ever made one.
    pub claim: Option<Claim>,
    /// Whether its guest has joined, and can do without its seed.
    pub joined: bool,
    pub gone: bool,
}

fn smbios(claim: &Claim) -> String {
    format!("uuid={}", claim.uuid)
}

/// Checks that there are exactly the right VMs, disks and seeds, that no stranger's VM was written
/// to, and that no VM was made twice. `destroyed` has the `smbios1` of each of our VMs that an
/// outsider destroyed.
pub fn audit_proxmox(
    proxmox: &Proxmox,
    machines: &[ExpectedState],
    strangers: &[VmSummary],
    destroyed: &BTreeSet<String>,
) {
    let (mut vms, mut seeds) = (bases_and_vms(proxmox).1, Vec::new());
    let volumes = disks_and_seeds(proxmox);
    let is_disk = |volume: &str| volume.contains(":vm-") || volume.contains(":base-");
    let in_drives =
        vms.iter().flat_map(|vm| vm.config.values()).filter_map(|drive| drive.split(',').next());
    let mut disks = Vec::from_iter(in_drives.filter(|volume| is_disk(volume)).map(String::from));
    for machine in machines.iter().filter(|machine| !machine.gone) {
        let claim = machine.claim.as_ref().unwrap();
        let smbios = smbios(claim);
        let own: Vec<_> =
            vms.extract_if(.., |vm| vm.config.get("smbios1") == Some(&smbios)).collect();
        match &own[..] {
            [vm] => assert!(
                vm.vmid == claim.vmid.get()
                    && vm.config[vm.config["boot"].split(['=', ';']).nth(1).unwrap()]
                        .contains("size=50G")
                    && vm.config["description"].contains(&claim.owner.to_string()),
                "{vm:?}"
            ),
            _ => assert!(
                own.is_empty() && destroyed.contains(&smbios),
                "{} has the VMs {own:?}",
                claim.owner
            ),
        }
        assert!(
            !(machine.joined && !own.is_empty() && claim.seed.is_some()),
            "{} kept its seed",
            claim.owner
        );
        let seed = Vec::from_iter(claim.seed_volumes().iter().map(ToString::to_string));
        for vm in &own {
            let is_there = |volume: &str| proxmox.simulator.file(&vm.node, volume).is_some();
            let snippets = vm.config.get("cicustom").into_iter().flat_map(|list| list.split(','));
            let mut needed = snippets.filter_map(|snippet| Some(snippet.split_once('=')?.1));
            assert!(needed.all(is_there), "{} lacks a snippet that it starts with", claim.owner);
            assert!(
                seed.iter().all(|file| volumes.contains(file)),
                "{} has lost its seed",
                claim.owner
            );
            let has_drive =
                vm.config.get("scsi30").is_some_and(|drive| drive.contains("cloudinit"));
            assert!(
                !has_drive || claim.seed.is_some(),
                "{} kept its cloud-init drive",
                claim.owner
            );
        }
        let nodes = 1 + claim.seed.as_ref().map_or(0, |seed| seed.copies.len());
        seeds.extend(std::iter::repeat_n(seed, nodes).flatten());
    }
    let mut strangers = strangers.to_vec();
    strangers.sort_by_key(|vm| vm.vmid);
    assert_eq!(vms, strangers, "a VM has leaked, or a stranger's has changed");
    for volume in volumes {
        let expected = if is_disk(&volume) { &mut disks } else { &mut seeds };
        let position = expected.iter().position(|expected| *expected == volume);
        expected.remove(position.unwrap_or_else(|| panic!("{volume} has leaked")));
    }
    assert_eq!(disks, [""; 0], "a disk is missing");

    let ours: BTreeSet<_> =
        machines.iter().flat_map(|machine| &machine.claim).map(smbios).collect();
    let mut started = BTreeSet::new();
    for request in proxmox
        .simulator
        .requests()
        .into_iter()
        .filter(|request| request.user == TOKEN_ID && request.status == 200)
    {
        let notes = request.description.as_deref().unwrap_or_default();
        let is_fresh_clone = machines
            .iter()
            .flat_map(|machine| &machine.claim)
            .any(|claim| notes.contains(&format!("capve-clone: {}", claim.uuid)));
        assert!(
            request.method == "GET"
                || request.path.ends_with("/clone")
                || (is_fresh_clone || notes.contains("capve-base: tests"))
                    && !request.path.ends_with("/start")
                || request.smbios.as_ref().is_none_or(|target| ours.contains(target)),
            "{request:?} is for a stranger"
        );
        assert!(!request.parameters.contains_key("destroy-unreferenced-disks"));
        if request.path.ends_with("/start") {
            started.extend(request.smbios);
        } else if let Some(created) =
            request.parameters.get("smbios1").filter(|smbios| !smbios.starts_with("sku="))
        {
            assert!(ours.contains(created), "{request:?} has no claim");
            assert!(!started.contains(created), "{created} was made again after its birth");
        }
    }
}

/// `audit_proxmox` for a harness's machines, and a check that further reconciles write nothing.
pub async fn audit(
    proxmox: &Proxmox,
    machines: &mut [Machine],
    strangers: &[VmSummary],
    destroyed: &BTreeSet<String>,
) {
    let expected = |machine: &Machine| ExpectedState {
        claim: machine.stored.binding.claim().cloned(),
        joined: machine.joined,
        gone: machine.stored.gone,
    };
    audit_proxmox(proxmox, &Vec::from_iter(machines.iter().map(expected)), strangers, destroyed);

    let before = writes(proxmox).len();
    for machine in machines.iter_mut().filter(|machine| !machine.stored.gone) {
        let binding = machine.stored.binding.clone();
        for _manager in ["this one", "a new one"] {
            let progress = machine.pass().await.progress;
            assert!(
                matches!(progress, Progress::Settled | Progress::Blocked(BlockReason::Missing)),
                "{progress:?}"
            );
            machine.restart_in(&DriverHarness::new(proxmox.clone()));
        }
        assert_eq!(machine.stored.binding, binding);
    }
    assert_eq!(writes(proxmox)[before..], [""; 0], "a further pass wrote");
}
