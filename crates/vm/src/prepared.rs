//! An image that is prepared once, in a builder VM, for all the VMs that are made from it.

use std::{fmt, time::Duration};

use sha2::{Digest, Sha256};

use crate::{ImageId, Source};

/// What is done to an image.
#[derive(Clone, PartialEq, Eq)]
pub struct Preparation {
    /// It may hold a proxy's password, so there is no `Debug`.
    pub cloud_config: String,
    /// The entries of its `runcmd`, each as a shell's command.
    pub commands: Vec<String>,
    /// The size of the builder's disk, such as `+4G`.
    pub disk: String,
    pub kubernetes_version: Option<String>,
    pub timeout: Duration,
}

#[derive(Clone, PartialEq, Eq)]
pub struct PreparedImage {
    /// The download or the volume that the builder starts from.
    pub original: Source,
    pub preparation: Preparation,
    /// A digest of all that decides the result.
    pub recipe: String,
    pub id: ImageId,
}

impl PreparedImage {
    /// The image that `preparation` makes of `original` for the objects of `namespace`. Unlike its
    /// original's, its ID never changes with the day, so that the VMs of one spec stay alike.
    pub fn new(original: Source, preparation: Preparation, namespace: &str) -> Self {
        let place = match &original {
            Source::Download(image) => {
                let checksum = image.checksum.as_ref().map_or("", |checksum| &checksum.hex);
                format!("{} {} {checksum}", image.url, image.extension())
            }
            other => other.to_string(),
        };
        let Preparation { cloud_config, disk, kubernetes_version, .. } = &preparation;
        let version = kubernetes_version.as_deref().unwrap_or_default();
        let digest = Sha256::digest(format!("{place}\n{version}\n{disk}\n{cloud_config}"));
        let recipe = hex::encode(&digest[..16]);
        Self { id: ImageId::of_recipe(&recipe, namespace), original, preparation, recipe }
    }
}

impl fmt::Display for PreparedImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, prepared", self.original)?;
        match &self.preparation.kubernetes_version {
            Some(version) => write!(f, " for {version}"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for PreparedImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({})", self.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(now: u64, namespace: &str, change: fn(&mut Preparation)) -> String {
        let mut preparation = Preparation {
            cloud_config: "#cloud-config\npackages: [a]\n".into(),
            commands: Vec::new(),
            disk: "+4G".into(),
            kubernetes_version: Some("v1.36.3".into()),
            timeout: Duration::ZERO,
        };
        change(&mut preparation);
        let original = Source::volume("s1:import/a.raw".parse().unwrap(), now);
        PreparedImage::new(original, preparation, namespace).id.to_string()
    }

    /// Users have bases that are named for this ID, which later releases must find.
    #[test]
    fn the_id_follows_from_the_recipe_and_the_namespace_alone() {
        let first = id(0, "a", |_| {});
        assert_eq!(first, "4b79bcf58e7a4ffafa8b9227");
        assert_eq!(id(1 << 40, "a", |it| it.timeout = Duration::MAX), first);
        for other in [
            id(0, "b", |_| {}),
            id(0, "a", |it| it.cloud_config += "runcmd: [b]"),
            id(0, "a", |it| it.disk = "+5G".into()),
            id(0, "a", |it| it.kubernetes_version = None),
        ] {
            assert_ne!(other, first);
        }
    }
}
