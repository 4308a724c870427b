//! The HA entries of a VM.

use super::*;

#[test]
fn once_the_vm_is_not_ours_only_an_unused_rule_with_our_uuid_is_removed() {
    let claim = Claim { enrolled: true, seed: None, ..claim(Stage::Started) };
    let name = claim.ha_name();
    let want = Desired { binding: Binding::Claim(claim.into()), ..want(Stage::Started, DELETE) };
    let rule = serde_json::json!({"rule": name, "nodes": "pve1", "resources": "vm:120"});
    let removal = Step::Write(Write::ChangeHa(HaChange::Remove(HaTable::Rules, name.clone())));
    for (comment, expected) in
        [(None, removal), (Some("theirs"), Step::Release), (Some(&name), Step::Release)]
    {
        let resource = |comment: &str| HaResource {
            sid: "vm:120".into(),
            comment: comment.into(),
            ..HaResource::default()
        };
        let config = HaConfig {
            resources: Vec::from_iter(comment.map(resource)),
            has_rules: true,
            rules: vec![serde_json::from_value(rule.clone()).unwrap()],
        };
        let ha = Some(Ok(HaView { config: config.into(), ..HaView::default() }));
        assert_eq!(plan(&want, &Observed { ha, ..vm(Power::Running, &[OTHER_UUID]) }), expected);
    }
}

#[test]
fn a_resource_that_outlived_our_vm_is_removed() {
    let claim = Claim { enrolled: true, seed: None, ..claim(Stage::Started) };
    let resource =
        HaResource { sid: "vm:120".into(), comment: claim.ha_name(), ..HaResource::default() };
    let want = Desired { binding: Binding::Claim(claim.into()), ..want(Stage::Started, DELETE) };
    let config = HaConfig { resources: vec![resource], ..HaConfig::default() };
    let ha = Some(Ok(HaView { config: config.into(), ..HaView::default() }));
    let removal = HaChange::Remove(HaTable::Resources, "vm:120".into());
    assert_eq!(plan(&want, &Observed { ha, ..nothing() }), Step::Write(Write::ChangeHa(removal)));
}

#[test]
fn a_failover_is_kept_to_the_nodes_that_have_the_vms_shared_storage() {
    let nodes = |list: &str| list.split(',').map(|name| name.parse().unwrap()).collect();
    let view = HaView {
        nodes: nodes("pve1,pve2,pve3"),
        shared_storages: [("lvm".parse().unwrap(), nodes("pve1,pve2"))].into(),
        ..HaView::default()
    };
    let (vm, wanted) =
        (vm(Power::Running, &[(SEED_DRIVE, "")]).vm.unwrap(), crate::HaSpec::default());
    let restriction = wanted.restriction(&claim(Stage::Started), &vm, &view);
    assert_eq!(restriction, crate::ha::HaNodeRestriction::Own(nodes("pve1,pve2")));
}

#[test]
fn an_enrolled_vm_leaves_ha_to_be_shut_down_and_is_left_for_ha_to_start() {
    let step = |wanted, power, state: &str| {
        let spec = VmSpec { power: Some(wanted), ..synced_spec() };
        let claim =
            Claim { enrolled: true, ..kept_as(spec.clone()).binding.claim().unwrap().clone() };
        let resource = HaResource {
            sid: "vm:120".into(),
            comment: claim.ha_name(),
            state: Some(state.into()),
            ..HaResource::default()
        };
        let config = HaConfig { resources: vec![resource], ..HaConfig::default() };
        let ha = Some(Ok(HaView { config: config.into(), ..HaView::default() }));
        let goal = Goal::Maintain {
            joined: false,
            ha: Some(HaSpec::default().into()),
            spec: Some(spec.into()),
        };
        let want = Desired { binding: Binding::Claim(claim.into()), ..want(Stage::Started, goal) };
        first_action(&want, &Observed { ha, ..seedless_vm(power, &[("cores", "2")]) })
    };
    let removal = Write::ChangeHa(HaChange::Remove(HaTable::Resources, "vm:120".into()));
    assert_eq!(step(Power::Stopped, Power::Running, "started"), Step::Write(removal));
    assert!(matches!(
        step(Power::Running, Power::Stopped, "started"),
        Step::Blocked(BlockReason::HaStarting(_))
    ));
    assert_eq!(step(Power::Running, Power::Stopped, "stopped"), Step::Write(Write::Start));
}
