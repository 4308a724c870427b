//! The user's constraints on a VM's node and VMID.

use std::{collections::BTreeSet, fmt, str::FromStr};

use capve_proxmox::{InvalidValue, NodeName, VmId};
use regex::{Regex, RegexBuilder};

use crate::{DEFAULT_VMIDS, Rejection, VOLUME_OWNER, VmIdPattern};

/// The size limit of a compiled regex. It bounds the memory and time that one annotation can cost.
const COMPILED_SIZE_LIMIT: usize = 256 << 10;
const TEXT_LIMIT: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    pub node: Option<NodeName>,
    pub node_regex: Option<Pattern>,
    /// Lists of allowed nodes. The VM's node must be in every list.
    pub node_lists: Vec<NodeList>,
    pub vmid: Option<VmId>,
    pub vmid_range: Option<VmIdRange>,
    pub vmid_regex: Option<VmIdPattern>,
    /// The VMIDs that an administrator allows. They count whichever plugins are enabled.
    pub allowed_vmids: Option<VmIdRange>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeList {
    /// The list's name in rejection messages.
    pub title: String,
    pub nodes: BTreeSet<NodeName>,
}

impl NodeList {
    /// A list of the nodes in `names`. An invalid name is left out, since no node can have it.
    pub fn new(title: impl Into<String>, names: &[String]) -> Self {
        Self { title: title.into(), nodes: names.iter().flat_map(|name| name.parse()).collect() }
    }
}

impl Constraints {
    pub(crate) fn check_lists(&self, node: &NodeName) -> Result<(), Rejection> {
        let lacking = self.node_lists.iter().find(|list| !list.nodes.contains(node));
        lacking.map_or(Ok(()), |list| Err(Rejection::NotListed(list.title.clone())))
    }

    /// Whether the user restricts the VMID, by a number, a range or a regex.
    pub fn restrict_vmid(&self) -> bool {
        self.vmid.is_some() || self.vmid_range.is_some() || self.vmid_regex.is_some()
    }

    /// The VMIDs that are tried, in this order, for a VM whose user has no rule for them.
    pub fn default_vmids(&self, seed: u64) -> impl Iterator<Item = VmId> + use<> {
        let all = self.allowed_vmids.map_or(DEFAULT_VMIDS, |it| it.first.get()..it.last.get() + 1);
        let start = all.start + (seed % all.len() as u64) as u32;
        let numbers = (start..all.end).chain(all.start..start).filter(|it| *it != VOLUME_OWNER);
        numbers.filter_map(|number| VmId::try_from(number).ok())
    }
}

/// A regular expression that may match anywhere, as CAPPX's do.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        self.0.is_match(text)
    }
}

impl FromStr for Pattern {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || {
            InvalidValue::new(
                text,
                "a valid regular expression of at most 1024 bytes, and 256 KiB compiled",
            )
        };
        if text.len() > TEXT_LIMIT {
            return Err(invalid());
        }
        let regex = RegexBuilder::new(text.trim()).size_limit(COMPILED_SIZE_LIMIT).build();
        regex.map(Self).map_err(|_| invalid())
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A range of VMIDs such as `100-150`, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmIdRange {
    pub first: VmId,
    pub last: VmId,
}

impl VmIdRange {
    pub fn contains(self, vmid: VmId) -> bool {
        (self.first..=self.last).contains(&vmid)
    }

    /// The lowest VMID of the range from `number` on.
    pub(crate) fn next_from(self, number: u32) -> Option<u32> {
        (number <= self.last.get()).then_some(number.max(self.first.get()))
    }
}

impl FromStr for VmIdRange {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let ends =
            text.split_once('-').map(|(first, last)| (first.trim().parse(), last.trim().parse()));
        match ends {
            Some((Ok(first), Ok(last))) if first <= last => Ok(Self { first, last }),
            _ => Err(InvalidValue::new(text, "a rising range of VMIDs, such as 100-150")),
        }
    }
}

impl fmt::Display for VmIdRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}
