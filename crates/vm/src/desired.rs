//! What an owner wants of its VM.

use std::time::Duration;

use capve_proxmox::{Mac, NodeName, Power, VmConfig, VmId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Claim, CloneMark, DriftPolicy, FirstBoot, HaSpec, Identity, NewVm, Nic, NicRecord, Owner,
    OwnerLine, Restrictions, SeedForm, Stage, Usage, Vm, VmSpec, disk::marked_name,
    seed::has_seed_disk, uuid_for,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    pub owner: Owner,
    /// The UID of the owner's object, which a move or a restore changes.
    pub uid: String,
    /// The installation that this manager is.
    pub installation: String,
    pub existing_vm: ExistingVm,
    pub binding: Binding,
    pub goal: Goal,
    /// Whether the guest is known to do without its seed after its first boot. The claim may know too.
    pub seed_removable: bool,
    /// The failure domain that a claim which is yet to be made is made in.
    pub domain: Option<String>,
    /// Whether the VM of a claim that has to be rebuilt may have been enrolled in HA.
    pub may_be_enrolled: bool,
    pub concurrency: Concurrency,
    /// What the spec would give a new VM. It is needed until the claim has it.
    pub first_boot: Option<FirstBoot>,
    pub migration: Option<Migration>,
    /// What the owner's identity allows, or `None` if the owner has credentials of its own.
    pub restrictions: Option<Restrictions>,
}

/// An order to move a VM to another node, which has been checked and has room reserved for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Migration {
    /// What tells this order from an earlier try at the same move.
    pub id: u64,
    pub from: NodeName,
    pub to: NodeName,
    /// Whether the target was checked for a VM that runs.
    pub is_live: bool,
}

/// What the user wants done about a VM that may be the owner's, and is not proven to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExistingVm {
    /// Nothing is written, and no other VM is made.
    #[default]
    Wait,
    TakeOver,
    Ignore,
}

impl Desired {
    /// What the object `owner` with the UID `uid` wants. All else has its default.
    pub fn new(
        owner: Owner,
        uid: String,
        installation: &str,
        binding: Binding,
        goal: Goal,
    ) -> Self {
        Self {
            owner,
            uid,
            installation: installation.to_owned(),
            existing_vm: ExistingVm::Wait,
            binding,
            goal,
            seed_removable: false,
            domain: None,
            may_be_enrolled: false,
            concurrency: Concurrency::default(),
            first_boot: None,
            migration: None,
            restrictions: None,
        }
    }

    /// The UUID of the owner's VM; if it has none, of the one that it would make.
    pub fn uuid(&self) -> Uuid {
        match &self.binding {
            Binding::Claim(claim) => claim.uuid,
            Binding::Uuid(uuid) => *uuid,
            Binding::Nothing | Binding::Adoptee { .. } => uuid_for(&self.installation, &self.uid),
        }
    }

    /// How a VM with `config` relates to `claim`, in this owner's hands.
    pub fn identify(&self, claim: &Claim, config: &VmConfig) -> Identity {
        match Identity::of(config, claim, &self.installation, &self.uid) {
            Identity::Ours if !self.may_adopt() && !self.is_made_for_it(config) => {
                Identity::Unmarked
            }
            identity => identity,
        }
    }

    /// Whether the owner may take a VM that was not made for it.
    pub(crate) fn may_adopt(&self) -> bool {
        self.restrictions.as_ref().is_none_or(|restrictions| restrictions.may_adopt)
    }

    /// Whether a VM with `config` is the owner's by a sign that no user can forge.
    pub(crate) fn is_made_for_it(&self, config: &VmConfig) -> bool {
        match OwnerLine::of(config) {
            Some(line) => !line.is_released && line.owner == self.owner.to_string(),
            None => {
                let own_uuid = self.restrictions.as_ref().and_then(|it| it.own_uuid);
                own_uuid.is_some() && Identity::uuid_of(config) == own_uuid
            }
        }
    }

    /// The limit on all VMs of the owner's namespace.
    pub fn quota(&self) -> Option<Usage> {
        self.restrictions.as_ref()?.quota
    }

    /// Whether a VM with `config` is a namesake: one that an object of the owner's name had, in any
    /// installation. One that was released counts only if the user asks for it.
    pub fn is_namesake(&self, config: &VmConfig) -> bool {
        // Its notes have been rewritten, but its disks still show that CAPVE made it.
        if let (None, Some(uuid)) = (OwnerLine::in_notes(config), config.uuid()) {
            return self.existing_vm != ExistingVm::Ignore
                && config.get("name") == Some(&self.owner.name)
                && config.drives().any(|drive| marked_name(&drive, uuid).is_some());
        }
        OwnerLine::of(config).is_some_and(|line| {
            let counts = match self.existing_vm {
                ExistingVm::Wait => !line.is_released,
                ExistingVm::TakeOver => true,
                ExistingVm::Ignore => false,
            };
            counts && line.owner == self.owner.to_string()
        })
    }

    /// The spec that the goal carries.
    pub fn spec(&self) -> Option<&VmSpec> {
        match &self.goal {
            Goal::Provision(new_vm) => Some(&new_vm.spec),
            Goal::Maintain { spec, .. } => spec.as_deref(),
            Goal::Delete(_) => None,
        }
    }

    /// The spec that the VM is compared with, unless it is only set up once.
    pub fn synced_spec(&self) -> Option<&VmSpec> {
        self.spec().filter(|spec| spec.drift != DriftPolicy::CreateOnly)
    }

    pub fn is_kept_in_sync(&self) -> bool {
        self.synced_spec().is_some()
    }

    pub(crate) fn nics(&self) -> &[Nic] {
        self.spec().map_or(&[], |spec| &spec.nics)
    }

    /// The NICs of a VM that is yet to be made.
    pub fn planned_nics(&self) -> Vec<NicRecord> {
        let Goal::Provision(new_vm) = &self.goal else { return Vec::new() };
        new_vm.spec.nics.iter().map(|nic| nic.record(self.uuid())).collect()
    }

    /// The MAC addresses that the seed is to name, in the order of the spec's NICs.
    pub fn macs(&self, vm: Option<&Vm>) -> Vec<Mac> {
        match (self.made_vm(vm), self.binding.claim(), self.synced_spec()) {
            (Some(vm), Some(claim), Some(spec)) => {
                claim.bind_nics(&spec.nics, &vm.config).iter().filter_map(|nic| nic.mac).collect()
            }
            // An edit to a machine's spec does not change its VM's NICs.
            (Some(vm), ..) => (0..).map_while(|nic| vm.config.mac(nic)).collect(),
            (None, ..) => self.planned_nics().iter().map(|nic| nic.mac).collect(),
        }
    }

    /// `vm`, if it is the owner's and has its own NICs. An unfinished clone has its template's.
    pub(crate) fn made_vm<'a>(&self, vm: Option<&'a Vm>) -> Option<&'a Vm> {
        let claim = self.binding.claim()?;
        vm.filter(|vm| {
            let is_unfinished =
                claim.stage == Stage::Claimed && CloneMark::on(&vm.config).is_some();
            !is_unfinished && self.identify(claim, &vm.config) == Identity::Ours
        })
    }

    /// What the guest of the made `vm` with `nics` was given; or will be, while its seed can change.
    pub(crate) fn first_boot_for(&self, nics: &[NicRecord], vm: Option<&Vm>) -> Option<FirstBoot> {
        let recorded = self.binding.claim().and_then(|claim| claim.first_boot.clone());
        let wanted = self.first_boot.as_ref().map(|wanted| wanted.given_to(nics));
        let is_final = |vm: &&Vm| {
            self.binding.has_run() || vm.power != Power::Stopped || has_seed_disk(&vm.config)
        };
        match vm.filter(is_final) {
            Some(vm) => recorded.or_else(|| Some(wanted?.with_addresses_of(&vm.config, nics))),
            None => wanted.or(recorded),
        }
    }

    pub fn is_deleting(&self) -> bool {
        matches!(self.goal, Goal::Delete(_))
    }

    /// Whether a VM that needed nothing for `earlier` needs nothing for this.
    pub fn asks_no_more_than(&self, earlier: &Self) -> bool {
        let is_handed_on = matches!(
            (&earlier.goal, &self.goal),
            (Goal::Provision(_), Goal::Maintain { joined: false, ha: None, spec: None })
        );
        let is_done = |claim: &Claim| claim.stage == Stage::Started && !claim.enrolled;
        self == earlier
            || (is_handed_on
                && self.migration.is_none()
                && self.binding == earlier.binding
                && self.binding.claim().is_some_and(is_done))
    }
}

/// The bounds on how many tasks of ours one storage has at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Concurrency {
    pub min: u8,
    pub max: u8,
}

impl Default for Concurrency {
    fn default() -> Self {
        Self { min: 1, max: 8 }
    }
}

/// What the owner has written down about its VM.
#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    Nothing,
    /// A provider ID with no claim of this owner's. The VM counts as born.
    Uuid(Uuid),
    /// No claim, and a request to take over this VM.
    Adoptee {
        vmid: VmId,
        name: String,
    },
    Claim(Box<Claim>),
}

impl Binding {
    /// Whether the VM is past being provisioned.
    pub fn has_run(&self) -> bool {
        match self {
            Self::Nothing => false,
            Self::Uuid(_) | Self::Adoptee { .. } => true,
            Self::Claim(claim) => claim.stage == Stage::Started,
        }
    }

    pub fn claim(&self) -> Option<&Claim> {
        match self {
            Self::Claim(claim) => Some(claim),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    /// Make the VM and see it running; or, if it is kept in sync, set up.
    Provision(Box<NewVm>),
    /// Look after a VM that has run. Its seed is spent once its guest has `joined`.
    Maintain {
        joined: bool,
        ha: Option<Box<HaSpec>>,
        /// The spec to compare the VM with. One whose policy is `CreateOnly` need not be given.
        spec: Option<Box<VmSpec>>,
    },
    Delete(Teardown),
}

impl Goal {
    /// The VM to make, if that is the goal.
    pub fn new_vm(&self) -> Option<&NewVm> {
        match self {
            Self::Provision(new_vm) => Some(new_vm),
            Self::Maintain { .. } | Self::Delete(_) => None,
        }
    }

    /// Whether the files of the claim's seed are to go while its VM stays. `has_booted` tells whether
    /// the VM has run for long enough to have read them.
    pub fn retires_seed(&self, claim: &Claim, has_booted: bool) -> bool {
        let Self::Maintain { joined, .. } = self else { return false };
        match claim.seed_form() {
            // CAPPX's guests take a boot with any other seed for a new instance.
            None | Some(SeedForm::Cappx) => false,
            Some(SeedForm::Disk) => true,
            Some(SeedForm::Iso | SeedForm::Snippets) => (*joined || has_booted) && !claim.adopted,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Teardown {
    pub disposal: Disposal,
    /// How long the guest has to shut down.
    pub grace: Duration,
    /// Whether the VM's protection is our own doing, and so ours to lift.
    pub lift_protection: bool,
    /// Whether the user agrees to lose disks that were attached by hand.
    pub destroy_attached_disks: bool,
    /// The disks that the spec lists just now.
    pub disks: Vec<DiskEntry>,
}

/// What a spec says of one disk, as far as a deletion cares. Records of abandoned VMs store this type.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskEntry {
    pub name: String,
    /// The disk's key in the config, or `None` on a machine, whose disks are known by name alone.
    pub key: Option<String>,
    pub keep: bool,
}

/// What becomes of a VM when its owner goes. Records of abandoned VMs store this type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Disposal {
    #[default]
    Destroy,
    /// The VM is destroyed once someone else has shut it down.
    DestroyOnceOff,
    Retain,
}
