//! What a root disk is to be made from, and how it will be.

use std::fmt;

use capve_proxmox::{NodeName, VmId, VolumeId};

use crate::{Image, ImageId, Inherited};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Download(Image),
    Volume(VolumeId, ImageId),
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
            Self::Template(_) | Self::Blank(_) => None,
        }
    }

    /// The image of another source, if this one names its download.
    pub fn borrowed_id(&self) -> Option<ImageId> {
        if let Self::Volume(volume, _) = self { ImageId::of_download(volume) } else { None }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Download(image) => f.write_str(&image.public_url()),
            Self::Volume(volume, _) | Self::Blank(Some(volume)) => volume.fmt(f),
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
    /// Whether it picks an ordinary VM instead, all of whose disks are copied.
    pub is_ordinary: bool,
}

impl TemplateSelector {
    pub fn kind(&self) -> &'static str {
        if self.is_ordinary { "ordinary VM" } else { "template" }
    }

    /// The field that it comes from.
    pub fn field(&self) -> &'static str {
        if self.is_ordinary { "copyOf" } else { "image.template" }
    }

    /// Proxmox may or may not have turned a VM's `tags` to lower case.
    pub fn matches(&self, vmid: VmId, name: Option<&str>, tags: Option<&str>) -> bool {
        let has = |wanted: &String| {
            capve_proxmox::split_tags(tags.unwrap_or_default())
                .any(|tag| tag.eq_ignore_ascii_case(wanted))
        };
        self.vmid.is_none_or(|wanted| wanted == vmid)
            && self.name.as_deref().is_none_or(|wanted| Some(wanted) == name)
            && self.tags.iter().all(has)
    }
}

impl fmt::Display for TemplateSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.vmid.map(|vmid| format!("the VMID {vmid}")),
            self.name.as_ref().map(|name| format!("the name {name}")),
            (!self.tags.is_empty()).then(|| format!("the tags {}", self.tags.join(", "))),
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
