//! Where a machine's root disk comes from.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// Declares a struct that has the fields of one source besides its own.
macro_rules! with_source_fields {
    ($(#[$($attribute:tt)*])* pub struct $name:ident { $($own:tt)* }) => {
        $(#[$($attribute)*])*
        #[x_kube(validation = Rule::new("has(self.url) || !(has(self.checksum) || has(self.checksumType) || has(self.format))").message("checksum, checksumType and format go with url"))]
        #[x_kube(validation = Rule::new("!has(self.checksumType) || !has(self.checksum) || size(self.checksum) in (self.checksumType.startsWith('md5') ? [0, 32, 36] : self.checksumType.startsWith('sha256') ? [0, 64, 71] : [0, 128, 135])").message("does not have the length of its checksumType").field_path(".checksum"))]
        pub struct $name {
            $($own)*
            /// The HTTP or HTTPS URL of an uncompressed qcow2, raw or vmdk image, which Proxmox downloads.
            #[schemars(length(max = 4096))]
            #[x_kube(validation = Rule::new("self.matches('^https?://[^ ]+$')").message("must be an HTTP or HTTPS URL"))]
            #[x_kube(validation = Rule::new("!self.matches('^[^?]*[.](gz|xz|zst|bz2|lzo|zip)([?].*)?$')").message("Proxmox cannot import a compressed image; unpack it and serve that"))]
            #[serde(default, skip_serializing_if = "String::is_empty")]
            pub url: String,
            /// The file's MD5, SHA-256 or SHA-512 digest in hex, with or without a prefix such as `sha256:`.
            /// Without one the download is not verified, and is repeated on each day (UTC) on which a
            /// machine is made.
            #[schemars(length(max = 135))]
            #[x_kube(validation = Rule::new("self.matches('^(?i)(|(md5:)?[0-9a-f]{32}|(sha256:)?[0-9a-f]{64}|(sha512:)?[0-9a-f]{128})$')").message("must be an MD5, SHA-256 or SHA-512 digest: 32, 64 or 128 hex digits"))]
            pub checksum: Option<String>,
            /// The algorithm that the checksum must be of. Default: the one that its length tells.
            pub checksum_type: Option<ChecksumType>,
            /// The file's format. Default: the one that the URL's extension tells, with `.img` taken for qcow2.
            pub format: Option<ImageFormat>,
            /// A disk image that Proxmox has already, such as `local:import/noble.qcow2`.
            #[schemars(
                length(max = 512),
                regex(pattern = r"^[a-zA-Z][a-zA-Z0-9._-]*:import/[a-zA-Z0-9_.+{}-]+$")
            )]
            pub volume: Option<String>,
            /// A VM template of your own. The machine gets its boot disk.
            pub template: Option<TemplateSelector>,
        }
    };
}

with_source_fields! {
    /// The source of the root disk: one of `url`, `volume`, `template` and `byVersion`.
    #[skip_serializing_none]
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
    #[serde(rename_all = "camelCase")]
    #[non_exhaustive]
    #[x_kube(validation = Rule::new("[has(self.url), has(self.volume), has(self.template), has(self.byVersion)].exists_one(given, given)").message("needs exactly one of url, volume, template and byVersion"))]
    #[x_kube(validation = Rule::new("!has(self.preparation) || !has(self.template)").message("goes with a url or a volume, as a VM template is used as it is; remove it").field_path(".preparation"))]
    pub struct Image {
        /// A source for each Kubernetes version. The first that matches the Machine's is taken.
        #[schemars(length(min = 1, max = 64))]
        pub by_version: Option<Vec<VersionedImage>>,
        /// Whether the disk shares its data with a template. Default: `Auto`, which links where that
        /// leaves the VM free to migrate.
        pub clone_mode: Option<CloneMode>,
        /// What is done to the image once, in a builder VM, before any VM is made from it. An entry of
        /// `byVersion` that is a template is used as it is.
        pub preparation: Option<Preparation>,
    }
}

/// What is done to an image once for each Kubernetes version.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Preparation {
    /// The cloud-config that the builder runs. Its commands have the Machine's version in
    /// `$KUBERNETES_VERSION`, and the first that fails ends the build. Anyone who can read this object can read it.
    #[schemars(length(min = 1, max = 65536))]
    pub cloud_config: String,
    /// The size of the builder's disk, or with `+` what is added to the image's. No VM's root disk can
    /// be smaller. Default: `+4G`.
    #[schemars(length(max = 24), regex(pattern = r"^\+?[0-9]+(\.[0-9]+)? ?[KMGTkmgt][iI]?[bB]?$"))]
    pub disk: Option<String>,
    /// How long the builder may take to start, and then to finish, such as `1h`. Default: `30m`.
    #[schemars(
        length(min = 2, max = 16),
        regex(pattern = r"^([0-9]{1,4}h)?([0-9]{1,4}m)?([0-9]{1,5}s)?$")
    )]
    #[x_kube(validation = Rule::new("duration(self) >= duration('1m')").message("must be at least 1m"))]
    pub timeout: Option<String>,
}

with_source_fields! {
    /// The source for some Kubernetes versions. In its `url`, `volume`, and `template`'s name and tags,
    /// `{version}` stands for the Machine's version, such as `v1.36.3`.
    #[skip_serializing_none]
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
    #[serde(rename_all = "camelCase")]
    #[non_exhaustive]
    #[x_kube(validation = Rule::new("[has(self.url), has(self.volume), has(self.template)].exists_one(given, given)").message("needs exactly one of url, volume and template"))]
    pub struct VersionedImage {
        /// A version such as `v1.36.3`, or `v1.36` for all its patch releases. Default: any.
        #[schemars(
            length(max = 64),
            regex(pattern = r"^v[0-9]+\.[0-9]+(\.[0-9]+([+-][a-zA-Z0-9.+-]+)?)?$")
        )]
        pub version: Option<String>,
    }
}

/// A selector for the template that has all that is given. Each node may have one copy of it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("has(self.name) || has(self.vmID) || has(self.tags)").message("needs a name, a vmID or tags"))]
pub struct TemplateSelector {
    /// The template's name.
    #[schemars(length(min = 1, max = 256))]
    pub name: Option<String>,
    /// The template's VMID.
    #[serde(rename = "vmID")]
    #[schemars(range(min = 100, max = 999999999))]
    pub vm_id: Option<u32>,
    /// Tags that the template has.
    #[schemars(length(min = 1, max = 16), inner(length(min = 1, max = 256)))]
    pub tags: Option<Vec<String>>,
    /// Which tags the template may have besides `tags`. Default: `Any`.
    pub other_tags: Option<OtherTags>,
}

/// Which further tags a template may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum OtherTags {
    /// It may have any.
    Any,
    /// Of the templates that match, only those with the fewest tags count.
    Fewest,
    /// It has exactly `tags`.
    None,
}

/// How a root disk is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum CloneMode {
    /// A linked clone where that leaves the VM free to migrate, and otherwise a copy.
    Auto,
    /// A linked clone. The machine goes only where that is possible.
    Linked,
    /// A copy.
    Full,
}

/// A hash function, by its own name or its tool's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ChecksumType {
    Sha256,
    Sha256sum,
    Sha512,
    Sha512sum,
    Md5,
    Md5sum,
}

/// A disk image format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ImageFormat {
    Qcow2,
    Raw,
    Vmdk,
}
