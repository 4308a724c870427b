//! Checks the privileges that do not depend on a storage or a bridge.

use std::collections::BTreeSet;

use capve_api::conditions::Reason;
use capve_proxmox::{Permissions, Privilege, Version};
use capve_scheduler::{Node, Purpose};
use capve_vm::NewVm;

use crate::{
    Check, Needs, Topic,
    role::{self, Release},
};

pub fn check(
    held: &Permissions,
    version: &Version,
    caller: &str,
    is_root: bool,
    nodes: &[Node],
    needs: &Needs,
) -> Vec<Check> {
    let release = if version.release.0 < 9 { Release::V8 } else { Release::V9 };
    let mut vm = role::VM.to_vec();
    let prepares = needs.sets.iter().any(|set| set.new_vm.source.prepared().is_some());
    if prepares {
        vm.push(role::CLONE);
    }
    let copies_images =
        needs.sets.iter().any(|set| needs_base_on_several_nodes(&set.new_vm, nodes));
    if copies_images {
        vm.push(role::MIGRATE);
    }
    let needs_agent =
        prepares || needs.sets.is_empty() || needs.sets.iter().any(|set| set.needs_agent);
    let has_agent = [release.agent_audit(), "VM.GuestAgent.Unrestricted"]
        .iter()
        .any(|privilege| held.allows_on_own_vms(privilege));
    let vms = held.own_vms_path();
    let mut checks = Vec::new();
    let mut flags = format!("--pve {release}");
    if let Some(id) = needs.storages.seed.as_ref().filter(|_| needs.storages.snippets) {
        vm.push(role::CLOUD_INIT);
        flags += &format!(" --snippet-storage {id}");
    }
    let fix = role::paste_with(&flags);
    match (needs_agent && !has_agent, needs.sets.is_empty()) {
        (true, true) => checks.push(Check::warning(
            Topic::Privileges,
            format!("without {} on {vms}, only static addresses are known", release.agent_audit()),
            &fix,
        )),
        (true, false) => vm.push(release.agent_audit()),
        (false, _) => {}
    }

    if !copies_images && !held.allows_on_own_vms(role::MIGRATE) {
        let detail = format!("without {} on {vms}, no node can be drained", role::MIGRATE);
        checks.push(Check::warning(Topic::Privileges, detail, &fix));
    }

    // A grant counts only if it reaches what is below its path.
    vm.retain(|privilege| !held.allows_on_own_vms(privilege));
    let mut node = role::NODE.to_vec();
    node.retain(|privilege| !held.allows("/nodes/any", privilege));
    let mut quorum = role::QUORUM.to_vec();
    quorum.retain(|privilege| !held.allows("/", privilege));
    for (path, missing) in [(&*vms, vm), ("/nodes", node), ("/", quorum)] {
        checks.push(match missing.is_empty() {
            true => Check::ok(Topic::Privileges, format!("all that is needed on {path}")),
            false => Check::failed(
                Topic::Privileges,
                Reason::PermissionDenied,
                format!("the credentials lack {} on {path}", missing.join(", ")),
                // The likeliest cause of a token with no rights at all.
                match held.is_empty() {
                    true => {
                        format!("{fix}; a token with privilege separation has none of its user's")
                    }
                    false => fix.clone(),
                },
            ),
        });
    }

    checks.extend(check_pools(held, needs));

    for set in needs.sets.iter().filter(|_| !is_root) {
        for (key, lacked) in lacked_for_settings(&set.new_vm, held, version) {
            checks.push(Check::failed(
                Topic::Privileges,
                Reason::PermissionDenied,
                format!("the {key} of {} takes {lacked}", set.name),
                lacked.how_to_grant(caller),
            ));
        }
        let keys = set.new_vm.spec.settings.root_only_keys();
        if !keys.is_empty() {
            checks.push(Check::failed(
                Topic::Privileges,
                Reason::RootRequired,
                format!(
                    "{} sets {}, which Proxmox takes only from root",
                    set.name,
                    keys.join(", ")
                ),
                "remove those options, or log in with the password of root@pam",
            ));
        }
    }
    checks
}

/// Whether the image is a prepared one, and more than one node would keep it on local storage.
fn needs_base_on_several_nodes(new_vm: &NewVm, nodes: &[Node]) -> bool {
    let is_local = |node: &&Node| {
        let chosen = Purpose::Disk.choose(&new_vm.request.storages.disk, node);
        chosen.is_ok_and(|id| node.named_storage(&id).is_ok_and(|storage| !storage.shared))
    };
    new_vm.source.prepared().is_some() && nodes.iter().filter(is_local).count() > 1
}

/// A failure for each pool that VMs are to join and that credentials for other pools cannot use.
fn check_pools(held: &Permissions, needs: &Needs) -> Vec<Check> {
    let own = held.own_pools();
    let named = needs.sets.iter().map(|set| set.new_vm.pool.as_deref());
    let mut checks = Vec::new();
    for pool in BTreeSet::from_iter(named.chain(needs.pool.as_deref().map(Some))) {
        let problem = match pool {
            Some(pool) if !own.is_empty() && !own.contains(&pool) => format!("and not in {pool}"),
            None if own.len() > 1 => "and the spec names none".to_owned(),
            _ => continue,
        };
        checks.push(Check::failed(
            Topic::Privileges,
            Reason::PermissionDenied,
            format!(
                "the credentials may make VMs only in the pool {}, {problem}",
                own.join(" or ")
            ),
            "name one that they may use in the field pool",
        ));
    }
    checks
}

/// The privileges that are lacked for the settings of a VM, its own and its template's, each with its key.
fn lacked_for_settings(
    new_vm: &NewVm,
    held: &Permissions,
    version: &Version,
) -> BTreeSet<(String, Privilege)> {
    let copies = new_vm.request.storages.copies.iter().flatten();
    let inherited = copies.filter_map(|copy| Some(("cpu", copy.cpu.as_deref()?)));
    let inherited = inherited.filter(|(key, _)| new_vm.spec.inherited_keys.contains(key));
    let mut lacked = BTreeSet::new();
    for (key, value) in new_vm.spec.settings.iter().chain(inherited) {
        // Placement reports PCI devices.
        if key.starts_with("hostpci") {
            continue;
        }
        let needed = Privilege::for_setting(key, value, version)
            .filter(|it| !held.allows(&it.path, &it.name));
        lacked.extend(needed.map(|privilege| (key.to_owned(), privilege)));
    }
    lacked
}
