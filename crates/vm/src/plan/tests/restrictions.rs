//! An owner that uses an identity, and whose claim may be forged.

use super::*;
use crate::{QuotaRequest, Refusal, Restrictions, Usage};

const NO_LINE: (&str, &str) = ("description", "");

/// `want` under an identity with no bounds. Its claim's UUID follows from its UID if it `is_own`.
fn restricted(want: Desired, is_own: bool) -> Desired {
    let own_uuid = is_own.then(|| want.uuid());
    Desired { restrictions: Some(Restrictions { own_uuid, ..Default::default() }), ..want }
}

fn with(mut want: Desired, change: impl FnOnce(&mut Restrictions)) -> Desired {
    change(want.restrictions.as_mut().unwrap());
    want
}

fn out_of_bounds(restrictions: &mut Restrictions) {
    restrictions.refusal = Some(Refusal::OutOfBounds("no".into()));
}

fn refused() -> Step {
    Step::Blocked(BlockReason::Refused(Refusal::OutOfBounds("no".into())))
}

#[test]
fn a_vm_with_no_owner_line_is_ours_only_by_a_uuid_that_no_user_chose() {
    let seen = vm(Power::Stopped, &[NO_LINE]);
    let deleting = |is_own| restricted(want(Stage::Started, DELETE), is_own);
    assert_eq!(plan(&deleting(true), &seen), Step::Write(Write::Destroy));
    assert!(matches!(plan(&deleting(false), &seen), Step::Leave(_)));
    assert_eq!(plan(&deleting(false), &vm(Power::Stopped, &[])), Step::Write(Write::Destroy));
}

#[test]
fn no_way_of_taking_a_vm_works_unless_it_is_allowed() {
    let Claim { vmid, uuid, .. } = claim(Stage::Started);
    let base = || restricted(want(Stage::Started, JOINED), false);
    let adopted = Claim { adopted: true, holder: Some("uid".into()), ..claim(Stage::Started) };
    let released = ("description", "capve-released: ProxmoxMachine/other/m");
    let take_over = ExistingVm::TakeOver;
    for (want, change) in [
        (Desired { binding: Binding::Adoptee { vmid, name: "m".into() }, ..base() }, NO_LINE),
        (Desired { binding: Binding::Uuid(uuid), ..base() }, NO_LINE),
        (Desired { binding: Binding::Claim(adopted.into()), ..base() }, released),
        (Desired { existing_vm: take_over, ..base() }, OTHER_STAMP),
        (Desired { existing_vm: take_over, binding: Binding::Nothing, ..base() }, ("name", "m")),
    ] {
        let seen = vm(Power::Running, &[change]);
        assert_eq!(plan(&want, &seen), Step::Blocked(BlockReason::AdoptionNotAllowed(vmid)));
        let allowed = with(want, |restrictions| restrictions.may_adopt = true);
        assert!(matches!(plan(&allowed, &seen), Step::Record(_) | Step::Write(_)));
    }
}

#[test]
fn nothing_is_made_or_deleted_in_the_name_of_anothers_uuid() {
    let making = |is_own| restricted(want(Stage::Claimed, provision()), is_own);
    assert!(matches!(first_action(&making(true), &nothing()), Step::Write(Write::Create(_))));
    assert_eq!(first_action(&making(false), &nothing()), Step::Blocked(BlockReason::ClaimUnproven));

    let deleting = restricted(want(Stage::Started, DELETE), false);
    assert_eq!(plan(&deleting, &nothing()), delete_seed());
    let shared = with(deleting, |restrictions| restrictions.is_seed_anothers = true);
    assert_eq!(first_action(&shared, &nothing()), Step::Release);
}

#[test]
fn a_refusal_holds_creation_and_corrections_but_no_start_or_deletion() {
    let refusing = |want| with(restricted(want, true), out_of_bounds);
    assert_eq!(first_action(&refusing(want(Stage::Claimed, provision())), &nothing()), refused());
    let deleting = refusing(want(Stage::Started, DELETE));
    assert_eq!(plan(&deleting, &vm(Power::Stopped, &[])), Step::Write(Write::Destroy));

    let kept = refusing(kept_as(synced_spec()));
    let step = |power, cores| first_action(&kept, &seedless_vm(power, &[("cores", cores)]));
    assert_eq!(step(Power::Running, "2"), Step::Settled);
    assert_eq!(step(Power::Running, "1"), refused());
    assert_eq!(step(Power::Stopped, "1"), Step::Write(Write::Start));
}

#[test]
fn only_growth_needs_a_share_of_the_quota() {
    let limit = Usage { cpus: 1, ..Usage::UNLIMITED };
    let kept = with(restricted(kept_as(synced_spec()), true), |it| it.quota = Some(limit));
    let [smaller, larger] = ["1", "8"].map(|it| seedless_vm(Power::Running, &[("cores", it)]));
    let correction = Step::configure(Params::new().with("cores", 2u8));
    assert_eq!(first_action(&kept, &larger), correction);

    let Step::RequestQuota(request @ QuotaRequest { wanted, held }) = first_action(&kept, &smaller)
    else {
        panic!("the VM grows unasked");
    };
    assert_eq!((wanted.cpus, held.cpus, wanted.disk), (2, 1, ByteSize::gib(50)));
    let granted = History { granted_quota: wanted, ..history() };
    assert_eq!(first_action_after(&kept, &smaller, &granted), correction);
    let excess = request.check(Usage::default(), limit).unwrap_err();
    let denied = History { quota_excess: Some(excess.clone()), ..history() };
    assert_eq!(
        first_action_after(&kept, &smaller, &denied),
        Step::Blocked(BlockReason::OverQuota(excess))
    );
    // What does not grow may stay over its limit.
    assert_eq!(request.check(wanted, Usage { disk: ByteSize(0), ..Usage::UNLIMITED }), Ok(()));
}
