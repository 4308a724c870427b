//! The claim: what an owner records about its VM before Proxmox is asked for it.

use std::{fmt, str::FromStr};

use capve_proxmox::{ByteSize, Fingerprint, NodeName, VmId};
use capve_scheduler::{Placement, Storages};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Desired, FirstBoot, Managed, NicRecord, OwnDisk, Owner, SeedRecord};

/// Each format only adds fields: 2 snippets, 3 failure domains and HA, 4 what is kept in sync, and
/// 5 all that follows `managed`.
const FORMAT: u32 = 5;

/// An owner's record of its VM. It is stored as JSON, and every later release must be able to read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    /// Keeps a copy of the object from taking the claim for its own.
    pub owner: Owner,
    pub uuid: Uuid,
    /// The Proxmox cluster, known by its CA.
    pub site: Fingerprint,
    /// The failure domain, or the entry of `sites`, whose site fields lead there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// Where the VM is made. It may migrate later.
    pub node: NodeName,
    pub vmid: VmId,
    pub stage: Stage,
    /// Absent for a VM that was found, not placed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storages: Option<Storages>,
    /// Absent for a VM that has no seed, or no longer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<SeedRecord>,
    /// What a relative disk size came to, so that it is added only once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_bytes: Option<ByteSize>,
    /// Whether the HA manager may have entries for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enrolled: bool,
    /// The parts of the config that are ours to change, for a VM that is kept in sync.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub managed: Option<Managed>,
    /// How often the claim has been written, which tells the newer of two copies.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: u64,
    /// Whether the VM was there before its owner, and so stays by default when that goes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adopted: bool,
    /// The installation in the VM's owner line. It travels with the claim, so a move writes nothing.
    /// Empty in an older format, whose reader fills its own in.
    #[serde(default, skip_serializing_if = "is_default")]
    pub installation: String,
    /// The UID of the object that last knew the VM to be its own. Only that puts an erased owner
    /// line back. `None` for a machine, which never releases its VM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub holder: Option<String>,
    /// The disks that go with the VM. `None` until the first look at a VM that this format did not make.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disks: Option<Vec<OwnDisk>>,
    /// The VM's NICs. `None`, like the next, until the first look at a VM that this format did not make.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nics: Option<Vec<NicRecord>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_boot: Option<FirstBoot>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// No guest has run, so the VM may still be made again, or elsewhere.
    Claimed,
    /// A guest may have run. The VM is never made again, and is started until it is seen running.
    Born,
    /// The VM has been seen running; or, if it is kept in sync, set up.
    Started,
}

#[derive(Debug, thiserror::Error)]
pub enum ClaimError {
    #[error(
        "it is damaged ({0}); restore it, or remove it to have the VM searched for by its UUID"
    )]
    Damaged(serde_json::Error),
    #[error("it has format {0}, from a newer CAPVE; upgrade again")]
    Newer(u32),
}

impl Claim {
    /// The claim of a VM that has no storages, seed or history yet.
    pub fn new(want: &Desired, uuid: Uuid, site: Fingerprint, node: NodeName, vmid: VmId) -> Self {
        Self {
            owner: want.owner.clone(),
            uuid,
            site,
            domain: want.domain.clone(),
            node,
            vmid,
            stage: Stage::Claimed,
            storages: None,
            seed: None,
            disk_bytes: None,
            enrolled: false,
            managed: want.is_kept_in_sync().then(Managed::default),
            revision: 0,
            adopted: false,
            installation: want.installation.clone(),
            holder: want.is_kept_in_sync().then(|| want.uid.clone()),
            disks: None,
            nics: None,
            first_boot: None,
        }
    }

    /// Whether the older `copy` would do in this claim's place. One look at the VM shows that it
    /// has been grown and started, or has lost its seed.
    pub fn is_covered_by(&self, copy: &Self) -> bool {
        let mut expected = Self { revision: copy.revision, ..self.clone() };
        if copy.stage == Stage::Born && self.stage == Stage::Started {
            expected.stage = Stage::Born;
            expected.disks = copy.disks.clone();
        }
        if self.seed.is_none() {
            expected.seed = copy.seed.clone();
        }
        expected == *copy
    }

    pub fn placement(&self) -> Option<Placement> {
        Some(Placement {
            node: self.node.clone(),
            vmid: self.vmid,
            storages: self.storages.clone()?,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    claim: T,
}

impl FromStr for Claim {
    type Err = ClaimError;

    fn from_str(json: &str) -> Result<Self, ClaimError> {
        let stored: Versioned<serde_json::Value> =
            serde_json::from_str(json).map_err(ClaimError::Damaged)?;
        if stored.version > FORMAT {
            return Err(ClaimError::Newer(stored.version));
        }
        serde_json::from_value(stored.claim).map_err(ClaimError::Damaged)
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = Versioned { version: FORMAT, claim: self };
        f.write_str(&serde_json::to_string(&stored).map_err(|_| fmt::Error)?)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Users have stored this format. Never change it here: add the next one beside it.
    pub const FORMAT_1: &str = concat!(
        r#"{"version":1,"owner":"ProxmoxMachine/ns/m","uuid":"0b5f6e0a-1111-4222-8333-444455556666","#,
        r#""site":"01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01","#,
        r#""node":"pve1","vmid":120,"stage":"Claimed","#,
        r#""storages":{"disk":"lvm","image":"local","seed":"local"},"#,
        r#""seed":{"storage":"local","removable":true},"diskBytes":1024}"#
    );

    pub const FORMAT_2: &str = concat!(
        r#"{"version":2,"owner":"ProxmoxMachine/ns/m","uuid":"0b5f6e0a-1111-4222-8333-444455556666","#,
        r#""site":"01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01","#,
        r#""node":"pve1","vmid":120,"stage":"Started","#,
        r#""seed":{"storage":"local","removable":true,"form":"Snippets","copies":["pve2"]}}"#
    );

    pub const FORMAT_3: &str = concat!(
        r#"{"version":3,"owner":"ProxmoxMachine/ns/m","uuid":"0b5f6e0a-1111-4222-8333-444455556666","#,
        r#""site":"01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01","#,
        r#""domain":"east","node":"pve1","vmid":120,"stage":"Started","enrolled":true}"#
    );

    pub const FORMAT_4: &str = concat!(
        r#"{"version":4,"owner":"ProxmoxVM/ns/m","uuid":"0b5f6e0a-1111-4222-8333-444455556666","#,
        r#""site":"01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01","#,
        r#""domain":"east","node":"pve1","vmid":120,"stage":"Started","#,
        r#""managed":{"keys":["cores"],"disks":{"scsi0":null,"scsi1":"capve-a"},"kept":["scsi2"],"tags":["a"],"smbios":["serial"]}}"#
    );

    pub const FORMAT_5: &str = concat!(
        r#"{"version":5,"owner":"ProxmoxVM/ns/m","uuid":"0b5f6e0a-1111-4222-8333-444455556666","#,
        r#""site":"01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01","#,
        r#""node":"pve1","vmid":120,"stage":"Started","seed":{"storage":"local","removable":true,"form":"Disk"},"#,
        r#""revision":7,"adopted":true,"installation":"0a1b2c3d","holder":"uid","#,
        r#""disks":[{"name":"root","key":"scsi0","volume":"ceph:vm-120-disk-0","size":1024,"serial":"s","wwn":"0x1","sources":[["lvm:vm-120-disk-0",1024]]}],"#,
        r#""nics":[{"name":"lan","slot":1,"mac":"02:00:00:00:00:01","network":"vmbr0.20"},{"slot":2,"mac":"02:00:00:00:00:02","network":"vmbr1","addresses":["192.0.2.9"]}],"#,
        r#""firstBoot":{"nics":[{"name":"lan","mac":"02:00:00:00:00:01","addresses":[{"ip":"192.0.2.5","pool":"ns/Pool/a"}],"dynamic":false,"settings":"192.0.2.5/24"}],"fields":{"node":"pve1"}}}"#
    );

    #[test]
    fn each_format_opens_whole() {
        for stored in [
            FORMAT_1,
            FORMAT_2,
            FORMAT_3,
            FORMAT_4,
            FORMAT_5,
            &FORMAT_2.replace("Snippets", "Cappx"),
        ] {
            let fields = stored.split_once(',').unwrap().1;
            let written = stored.parse::<Claim>().unwrap().to_string();
            assert_eq!(written, format!(r#"{{"version":{FORMAT},{fields}"#));
        }
    }

    #[test]
    fn a_newer_format_is_not_guessed_at() {
        assert!(matches!(r#"{"version":6}"#.parse::<Claim>(), Err(ClaimError::Newer(6))));
        assert!(matches!("{".parse::<Claim>(), Err(ClaimError::Damaged(_))));
    }
}
