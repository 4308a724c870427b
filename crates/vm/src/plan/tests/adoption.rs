//! What an owner with no claim does with a VM that exists.

use super::*;

#[test]
fn a_provider_id_adopts_an_unstamped_vm_only_under_its_own_name() {
    let want = Desired {
        binding: Binding::Uuid(claim(Stage::Claimed).uuid),
        ..want(Stage::Started, JOINED)
    };
    assert_eq!(
        recorded(plan(&want, &vm(Power::Stopped, &[("description", "")]))).stage,
        Stage::Started
    );
    assert!(recorded(plan(&want, &vm(Power::Running, &[]))).seed.unwrap().removable);
    let twins = Observed { lookalikes: vec!["121".parse().unwrap()], ..vm(Power::Running, &[]) };
    assert!(matches!(plan(&want, &twins), Step::Blocked(BlockReason::Ambiguous(_))));
    let renamed = vm(Power::Running, &[("description", ""), ("name", "database")]);
    assert!(matches!(plan(&want, &renamed), Step::Blocked(BlockReason::OwnedByAnother { .. })));
    assert_eq!(plan(&want, &nothing()), Step::Blocked(BlockReason::Missing));
}

#[test]
fn a_namesake_is_taken_only_when_the_user_asks() {
    let want = Desired { binding: Binding::Nothing, ..want(Stage::Claimed, provision()) };
    let seen = vm(Power::Running, &[]);
    assert!(matches!(plan(&want, &seen), Step::Blocked(BlockReason::Namesake { .. })));
    let asked = Desired { existing_vm: ExistingVm::TakeOver, ..want };
    let taken = recorded(plan(&asked, &seen));
    assert_eq!((taken.uuid, taken.seed), (claim(Stage::Born).uuid, claim(Stage::Born).seed));
    assert!(matches!(plan(&Desired { goal: DELETE, ..asked }, &seen), Step::Leave(_)));
}

fn adopting(name: &str) -> Desired {
    let binding = Binding::Adoptee { vmid: claim(Stage::Started).vmid, name: name.into() };
    Desired { binding, ..kept_as(VmSpec { is_adopted: true, ..synced_spec() }) }
}

#[test]
fn an_adopted_vm_counts_as_started_and_keeps_its_uuid() {
    let claim =
        recorded(plan(&adopting("m"), &vm(Power::Stopped, &[("description", "mine"), OTHER_UUID])));
    assert_eq!((claim.adopted, claim.stage), (true, Stage::Started));
    assert_eq!(format!("uuid={}", claim.uuid), OTHER_UUID.1);
}

#[test]
fn only_an_ordinary_vm_of_that_name_with_no_owner_is_adopted() {
    let (notes, unfinished) =
        (("description", "mine"), format!("capve-clone: {}", uuid::Uuid::max()));
    let refused = [
        vm(Power::Stopped, &[notes, ("name", "other")]),
        vm(Power::Stopped, &[notes, ("template", "1")]),
        vm(Power::Stopped, &[notes, ("smbios1", "")]),
        vm(Power::Stopped, &[("description", &unfinished)]),
        vm(Power::Stopped, &[OTHER_STAMP]),
        Observed { claimant: Some("another".into()), ..vm(Power::Stopped, &[notes]) },
        nothing(),
    ];
    for seen in refused {
        let step = plan(&adopting("m"), &seen);
        assert!(
            matches!(step, Step::Blocked(BlockReason::NotAdoptable(_))),
            "{step:?} for {:?}",
            seen.vm
        );
    }
}
