//! What a root disk is to be made from, and how it will be.

use std::{collections::BTreeSet, fmt, sync::Arc};

use capve_proxmox::{GuestEntry, NodeName, VmId, VolumeId, split_tags};

use crate::{Image, ImageId, Inherited, PreparedImage};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Download(Image),
    Volume(VolumeId, ImageId),
    Prepared(Arc<PreparedImage>),
    Template(TemplateSelector),
    /// The VM must be where this ISO is.
    Blank(Option<VolumeId>),
}

impl Source {
    /// `now` is in seconds since 1970.
    pub fn volume(volume: VolumeId, now: u64) -> Self {
        let id = ImageId::new(&volume.to_string(), None, now);
        Self::Volume(volume, id)
    }

    /// What its file and its bases are named for.
    pub fn image_id(&self) -> Option<ImageId> {
        match self {
            Self::Download(Image { id, .. }) | Self::Volume(_, id) => Some(id.clone()),
            Self::Prepared(image) => Some(image.id.clone()),
            Self::Template(_) | Self::Blank(_) => None,
        }
    }

    /// Its own ID, and that of the image that it is prepared from.
    pub fn image_ids(&self) -> impl Iterator<Item = ImageId> + use<> {
        let original = self.prepared().and_then(|image| image.original.image_id());
        self.image_id().into_iter().chain(original)
    }

    /// The image of another source, if this one names its download.
    pub fn borrowed_id(&self) -> Option<ImageId> {
        match self.original() {
            Self::Volume(volume, _) => ImageId::of_download(volume),
            _ => None,
        }
    }

    pub fn prepared(&self) -> Option<&PreparedImage> {
        if let Self::Prepared(image) = self { Some(image) } else { None }
    }

    /// This source as it is before any preparation.
    pub fn original(&self) -> &Self {
        self.prepared().map_or(self, |image| &image.original)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Download(image) => f.write_str(&image.public_url()),
            Self::Volume(volume, _) | Self::Blank(Some(volume)) => volume.fmt(f),
            Self::Prepared(image) => image.fmt(f),
            Self::Blank(None) => f.write_str("a blank disk"),
            Self::Template(selector) => write!(f, "the {} with {selector}", selector.kind()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TemplateSelector {
    pub name: Option<String>,
    pub vmid: Option<VmId>,
    pub tags: Vec<String>,
    pub other_tags: OtherTags,
    /// Whether it picks an ordinary VM instead, all of whose disks are copied.
    pub is_ordinary: bool,
}

/// Which tags a template may have besides those that its selector lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OtherTags {
    #[default]
    Any,
    Fewest,
    None,
}

impl TemplateSelector {
    pub fn kind(&self) -> &'static str {
        if self.is_ordinary { "ordinary VM" } else { "template" }
    }

    /// The field that it comes from.
    pub fn field(&self) -> &'static str {
        if self.is_ordinary { "copyOf" } else { "image.template" }
    }

    /// Whether a VM with this VMID, name and tags can be the one. Only `select` compares VMs.
    pub fn matches(&self, vmid: VmId, name: Option<&str>, tags: Option<&str>) -> bool {
        let (wanted, tags) = (tag_set(Some(&self.tags.join(";"))), tag_set(tags));
        self.vmid.is_none_or(|wanted| wanted == vmid)
            && self.name.as_deref().is_none_or(|wanted| Some(wanted) == name)
            && tags.is_superset(&wanted)
            && (self.other_tags != OtherTags::None || tags == wanted)
    }

    /// The guests among `all` that it selects.
    pub fn select<'a>(&self, all: impl Iterator<Item = &'a GuestEntry>) -> Vec<&'a GuestEntry> {
        let mut found = Vec::from_iter(all.filter(|vm| {
            vm.template != self.is_ordinary
                && self.matches(vm.vmid, vm.name.as_deref(), vm.tags.as_deref())
        }));
        if self.other_tags == OtherTags::Fewest {
            let count = |vm: &&GuestEntry| tag_set(vm.tags.as_deref()).len();
            let fewest = found.iter().map(count).min();
            found.retain(|vm| Some(count(vm)) == fewest);
        }
        found
    }
}

/// Proxmox may or may not have turned a VM's `tags` to lower case.
fn tag_set(tags: Option<&str>) -> BTreeSet<String> {
    split_tags(tags.unwrap_or_default()).map(str::to_lowercase).collect()
}

impl fmt::Display for TemplateSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.vmid.map(|vmid| format!("the VMID {vmid}")),
            self.name.as_ref().map(|name| format!("the name {name}")),
            (!self.tags.is_empty()).then(|| format!("the tags {}", self.tags.join(", "))),
            match self.other_tags {
                OtherTags::Any => None,
                OtherTags::Fewest => Some("the fewest other tags".to_owned()),
                OtherTags::None => Some("no other tag".to_owned()),
            },
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(" and "))
    }
}

/// How a VM can be made just now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A new VM, with a copy of `volume`. Of a template, only what is `inherited` can reach it.
    Import {
        volume: VolumeId,
        format: Option<&'static str>,
        inherited: Inherited,
    },
    Blank,
    /// A clone, which starts with all that its source has. `key` is that of a base template.
    Clone {
        node: NodeName,
        vmid: VmId,
        full: bool,
        format: Option<&'static str>,
        key: Option<String>,
    },
}
