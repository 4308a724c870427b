//! What the root disk is made from.

use capve_api::image::{self, Image, VersionedImage};
use capve_proxmox::VmId;
use capve_scheduler::CloneMode;
use capve_vm::{ImageFormat, OtherTags, Source, TemplateSelector};

use crate::{
    SpecError,
    fields::{given, parse},
};

const PLACEHOLDER: &str = "{version}";

pub fn clone_mode(image: &Image) -> CloneMode {
    match image.clone_mode {
        Some(image::CloneMode::Linked) => CloneMode::Linked,
        Some(image::CloneMode::Full) => CloneMode::Full,
        _ => CloneMode::Auto,
    }
}

pub fn other_tags(template: &image::TemplateSelector) -> OtherTags {
    match template.other_tags {
        Some(image::OtherTags::Fewest) => OtherTags::Fewest,
        Some(image::OtherTags::None) => OtherTags::None,
        _ => OtherTags::Any,
    }
}

/// The source that `image` means for a machine of the Kubernetes `version`, at the time `now` in
/// seconds since 1970.
pub fn source(image: &Image, version: Option<&str>, now: u64) -> Result<Source, SpecError> {
    let Some(entries) = &image.by_version else {
        let mut only = VersionedImage::default();
        let Image { url, checksum, format, volume, template, .. } = image.clone();
        only.url = url;
        only.checksum = checksum;
        only.format = format;
        only.volume = volume;
        only.template = template;
        return read("image", &only, str::to_owned, now);
    };
    let unmatched = |problem: String| SpecError::invalid("image.byVersion", problem);
    let version =
        version.ok_or_else(|| unmatched("the Machine has no version; give it one".into()))?;
    let entry =
        entries.iter().find(|entry| given(&entry.version).is_none_or(|own| covers(own, version)));
    let entry = entry.ok_or_else(|| {
        unmatched(format!("no entry is for {version}; refer to a machine template that has one"))
    })?;
    read("image.byVersion", entry, |text| text.replace(PLACEHOLDER, version), now)
}

/// `v1.3` covers `v1.3.1`, and that `v1.3.1+k3s1`; neither covers `v1.30.1`.
fn covers(wanted: &str, version: &str) -> bool {
    version
        .strip_prefix(wanted)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '+', '-']))
}

fn read(
    field: &str,
    entry: &VersionedImage,
    fill: impl Fn(&str) -> String,
    now: u64,
) -> Result<Source, SpecError> {
    let field = |name| format!("{field}.{name}");
    if let Some(template) = &entry.template {
        let vmid = template.vm_id.map(VmId::try_from).transpose();
        let selector = TemplateSelector {
            name: given(&template.name).map(&fill),
            vmid: vmid.map_err(|problem| SpecError::invalid(&field("template.vmID"), problem))?,
            tags: template.tags.iter().flatten().map(|tag| fill(tag)).collect(),
            other_tags: other_tags(template),
            is_ordinary: false,
        };
        if selector == TemplateSelector::default() {
            return Err(SpecError::invalid(&field("template"), "needs a name, a vmID or tags"));
        }
        return Ok(Source::Template(selector));
    }
    if let Some(volume) = parse(&field("volume"), given(&entry.volume).map(&fill).as_deref())? {
        return Ok(Source::volume(volume, now));
    }
    let format = entry.format.map(|format| match format {
        image::ImageFormat::Raw => ImageFormat::Raw,
        image::ImageFormat::Vmdk => ImageFormat::Vmdk,
        _ => ImageFormat::Qcow2,
    });
    let checksum = parse(&field("checksum"), given(&entry.checksum))?;
    let image = capve_vm::Image::new(&fill(&entry.url), checksum, format, now);
    image.map(Source::Download).map_err(|problem| SpecError::invalid(&field("url"), problem))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_entry_that_covers_the_version_is_taken_and_filled_in() {
        let image = serde_json::from_value(json!({"byVersion": [
            {"version": "v1.3.1", "volume": "s1:import/exact.raw"},
            {"version": "v1.3", "url": "https://a.example/{version}.img"},
            {"version": "v1.30", "template": {"name": "kube-{version}", "tags": ["{version}"]}},
        ]}));
        let of = |version| {
            source(image.as_ref().unwrap(), version, 0)
                .map_or_else(|error| error.to_string(), |source| source.to_string())
        };
        assert_eq!(of(Some("v1.3.1+k3s1")), "s1:import/exact.raw");
        assert_eq!(of(Some("v1.3.10")), "https://a.example/v1.3.10.img");
        assert_eq!(
            of(Some("v1.30.1")),
            "the template with the name kube-v1.30.1 and the tags v1.30.1"
        );
        assert!(of(Some("v1.31.0")).starts_with("image.byVersion: no entry is for v1.31.0"));
        assert!(of(None).contains("has no version"));
    }
}
