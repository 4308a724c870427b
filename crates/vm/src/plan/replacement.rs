//! Whether a Machine whose VM cannot migrate may be deleted, for Cluster API to make another.

use capve_proxmox::{VmConfig, VolumeId};
use capve_scheduler::VOLUME_OWNER;

use crate::{Claim, Disk, seed::is_seed_disk};

/// What is known of a Machine that is to be replaced.
#[derive(Clone, Debug, Default)]
pub struct Replacement {
    /// Whether a MachineSet or a control plane would make another.
    pub has_controller: bool,
    pub is_control_plane: bool,
    /// The other Machines of its set, each with whether it is healthy.
    pub peers: Vec<(String, bool)>,
    /// A disk whose data a new machine would not have.
    pub data_disk: Option<VolumeId>,
    /// Why a new machine could not be placed.
    pub no_room: Option<String>,
    /// The Machine that is being replaced already.
    pub under_way: Option<String>,
}

/// Why a Machine is not replaced.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplacementRefusal {
    #[error("nothing would make another Machine in its place")]
    NoController,
    #[error("a new machine would not have the data on {0}")]
    DataDisk(VolumeId),
    #[error("a control plane needs three machines to keep its quorum without one")]
    TooFewMembers,
    #[error("a new machine could not be placed, as {0}")]
    NoRoom(String),
    #[error("control plane Machine {0} is not healthy yet")]
    UnhealthyMember(String),
    #[error("Machine {0} is replaced first")]
    UnderWay(String),
}

impl ReplacementRefusal {
    /// Whether it is likely to end by itself.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::UnhealthyMember(_) | Self::UnderWay(_))
    }
}

impl Replacement {
    pub fn check(&self) -> Result<(), ReplacementRefusal> {
        if !self.has_controller {
            return Err(ReplacementRefusal::NoController);
        }
        if let Some(volume) = &self.data_disk {
            return Err(ReplacementRefusal::DataDisk(volume.clone()));
        }
        if let Some(machine) = &self.under_way {
            return Err(ReplacementRefusal::UnderWay(machine.clone()));
        }
        if self.is_control_plane {
            if let Some((name, _)) = self.peers.iter().find(|(_, is_healthy)| !is_healthy) {
                return Err(ReplacementRefusal::UnhealthyMember(name.clone()));
            }
            if self.peers.len() < 2 {
                return Err(ReplacementRefusal::TooFewMembers);
            }
        }
        match &self.no_room {
            Some(why) => Err(ReplacementRefusal::NoRoom(why.clone())),
            None => Ok(()),
        }
    }

    /// A disk of the claim's VM that holds data, attached or not. A CSI volume that `is_shared` follows its Pod.
    pub fn data_disk_of(
        claim: &Claim,
        config: &VmConfig,
        is_shared: impl Fn(&VolumeId) -> bool,
    ) -> Option<VolumeId> {
        let root = claim.root_disk_in(config);
        let is_csi = |volume: &VolumeId| {
            volume.owner().is_some_and(|owner| owner.get() == VOLUME_OWNER)
                && !Disk::is_kept(volume)
        };
        let others = config.drives().filter(|drive| {
            !drive.is_cdrom && Some(&drive.key) != root.as_ref() && !is_seed_disk(drive)
        });
        others.filter_map(|drive| drive.volume).find(|it| !(is_csi(it) && is_shared(it)))
    }
}
