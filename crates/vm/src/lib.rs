//! One VM's life as a pure function: [`plan`] maps what is wanted, what was seen and what
//! was done before to one [`Step`].
//!
//! Every decision that could harm a VM is made here, where it can be read and tested without I/O.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod address;
mod base;
mod claim;
mod desired;
mod disk;
mod drift;
mod first_boot;
mod ha;
mod ha_spread;
mod history;
mod identity;
mod image;
mod inherited;
mod managed;
mod mobility;
mod new_vm;
mod nic;
mod observed;
mod own_disks;
mod owner_line;
mod plan;
mod prepared;
mod restrictions;
mod seed;
mod source;
mod spec;
mod step;
mod usage;

pub use address::{Address, AddressConflict, AddressUse};
pub use base::{Base, BaseState, Provenance};
pub use claim::{Claim, ClaimError, Stage};
pub use desired::{
    Binding, Concurrency, Desired, DiskEntry, Disposal, ExistingVm, Goal, Migration, Teardown,
};
pub use disk::{Disk, DiskOption, DiskSize, ROOT_DISK};
pub use drift::Difference;
pub use first_boot::{FirstBoot, FirstBootField, GuestNic, StaticAddress};
pub use ha::{HaLayout, HaLimitation, HaSpec, HaView};
pub use history::{History, SeedState};
pub use identity::{
    CloneMark, Identity, Owner, is_made_by, provider_id, uuid_for, uuid_of_provider_id,
};
pub use image::{Image, ImageFormat, ImageId};
pub use inherited::{INHERITED_KEYS, Inherited, copied_keys};
pub use managed::Managed;
pub use mobility::{Hindrance, Mobility, Target};
pub use new_vm::NewVm;
pub use nic::{Nic, NicRecord};
pub use observed::{
    AbsenceCheck, Assumption, Evidence, HiddenGuest, Observed, PastTask, SiteStatus, Vm,
};
pub use own_disks::OwnDisk;
pub use owner_line::OwnerLine;
pub use plan::{
    AbandonPolicy, BaseStep, BaseUse, Build, BuildFailure, BuildPhase, BuildStep, DeletionState,
    FileTasks, IN_FLIGHT, ImageLedger, ObservedBuild, Replacement, ReplacementRefusal, Verdict,
    can_still_land, first_claim, has_never_run, may_collect_base, plan, plan_base, plan_build,
};
pub use prepared::{Preparation, PreparedImage};
pub use restrictions::{Refusal, Restrictions};
pub use seed::{SEED_DRIVE, SeedFile, SeedForm, SeedRecord, capmox_seed};
pub use source::{Origin, OtherTags, Source, TemplateSelector};
pub use spec::{DriftPolicy, ISO_DRIVE, VmSpec};
pub use step::{BlockReason, Read, Step, Write};
pub use usage::{QuotaExcess, QuotaRequest, Usage};
