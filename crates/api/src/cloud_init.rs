//! The user's own cloud-config. Keys are cloud-init's, but for `runCmd` and `writeFiles`.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// Additions to a machine's cloud-init data.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CloudInit {
    /// Cloud-config that is merged in before the bootstrap data: its list entries come first, and
    /// its single values win. It is not a template, and it needs cloud-config bootstrap data.
    pub user: Option<UserData>,
}

/// Cloud-config. Anyone who can read this object can read the passwords and keys in it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct UserData {
    /// Commands to run early in every boot.
    #[schemars(length(max = 1024))]
    pub bootcmd: Option<Vec<String>>,
    /// The CAs that the guest trusts.
    pub ca_certs: Option<CaCerts>,
    /// How passwords are set.
    pub chpasswd: Option<Chpasswd>,
    /// Whether cloud-init rewrites `/etc/hosts`. Default: it only adds the host name.
    pub manage_etc_hosts: Option<bool>,
    /// Whether the fingerprints of authorized keys are kept off the console.
    pub no_ssh_fingerprints: Option<bool>,
    /// Whether the package lists are updated.
    pub package_update: Option<bool>,
    /// Whether installed packages are upgraded.
    pub package_upgrade: Option<bool>,
    /// Packages to install before any command runs.
    #[schemars(length(max = 1024))]
    pub packages: Option<Vec<String>>,
    /// The default user's password.
    pub password: Option<String>,
    /// Commands to run once, before those of the bootstrap data.
    #[serde(rename = "runCmd")]
    #[schemars(length(max = 1024))]
    pub run_cmd: Option<Vec<String>>,
    /// What SSH prints.
    pub ssh: Option<Ssh>,
    /// Public keys that may log in as the default user.
    #[schemars(length(max = 1024))]
    pub ssh_authorized_keys: Option<Vec<String>>,
    /// The SSH host keys. Default: new ones.
    pub ssh_keys: Option<SshKeys>,
    /// Whether SSH accepts passwords.
    pub ssh_pwauth: Option<bool>,
    /// The default user's name.
    pub user: Option<String>,
    /// Users to create in place of the image's default user.
    #[schemars(length(max = 1024))]
    pub users: Option<Vec<User>>,
    /// Files to write.
    #[serde(rename = "writeFiles")]
    #[schemars(length(max = 1024))]
    pub write_files: Option<Vec<File>>,
}

/// Trusted CAs.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct CaCerts {
    /// Whether the image's own CAs are distrusted.
    pub remove_defaults: Option<bool>,
    /// Certificates to trust, in PEM form.
    #[schemars(length(max = 1024))]
    pub trusted: Option<Vec<String>>,
}

/// Password settings.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct Chpasswd {
    /// Whether passwords must be changed at the first login: the string `true` or `false`.
    #[schemars(regex(pattern = r"^(?i)(true|false|yes|no)$"))]
    pub expire: Option<String>,
}

/// SSH output.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct Ssh {
    /// Whether the public host keys are printed on the console.
    pub emit_keys_to_console: Option<bool>,
}

/// SSH host keys.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct SshKeys {
    /// The private DSA key.
    pub dsa_private: Option<String>,
    /// The public DSA key.
    pub dsa_public: Option<String>,
    /// The private ECDSA key.
    pub ecdsa_private: Option<String>,
    /// The public ECDSA key.
    pub ecdsa_public: Option<String>,
    /// The private RSA key.
    pub rsa_private: Option<String>,
    /// The public RSA key.
    pub rsa_public: Option<String>,
}

/// A user account.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct User {
    /// The login name.
    pub name: String,
    /// The day on which the account is disabled, as `2030-12-31`.
    #[schemars(regex(pattern = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$"))]
    pub expiredate: Option<String>,
    /// The real name.
    pub gecos: Option<String>,
    /// The user's supplementary groups.
    #[schemars(length(max = 1024))]
    pub groups: Option<Vec<String>>,
    /// The home directory.
    #[schemars(regex(pattern = r"^/.+"))]
    pub homedir: Option<String>,
    /// Days from the password's expiry until the account is disabled.
    #[schemars(range(max = 99999))]
    pub inactive: Option<u32>,
    /// Whether logging in by password is off. Default: true.
    pub lock_passwd: Option<bool>,
    /// Whether the home directory is left uncreated.
    pub no_create_home: Option<bool>,
    /// Whether the user is left out of `lastlog` and `faillog`.
    pub no_log_init: Option<bool>,
    /// Whether no group of the user's name is created.
    pub no_user_group: Option<bool>,
    /// The password's hash.
    pub passwd: Option<String>,
    /// The main group.
    pub primary_group: Option<String>,
    /// The SELinux user.
    pub selinux_user: Option<String>,
    /// The login shell.
    pub shell: Option<String>,
    /// The email address of an Ubuntu One account to create the user from.
    pub snapuser: Option<String>,
    /// Public keys that may log in.
    #[schemars(length(max = 1024))]
    pub ssh_authorized_keys: Option<Vec<String>>,
    /// Accounts to import public keys from.
    #[schemars(length(max = 1024))]
    pub ssh_import_id: Option<Vec<String>>,
    /// Whether SSH logins are told to use the default user.
    pub ssh_redirect_user: Option<bool>,
    /// Rules for sudo.
    #[schemars(length(max = 1024))]
    pub sudo: Option<Vec<String>>,
    /// Whether this is a system account.
    pub system: Option<bool>,
}

/// A file to write.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct File {
    /// The file's path in the guest.
    pub path: Option<String>,
    /// The file's content.
    pub content: Option<String>,
    /// How the content is encoded, such as `b64` or `gz+b64`. Default: plain text.
    pub encoding: Option<String>,
    /// The file's owner, as `user:group`. Default: `root:root`.
    pub owner: Option<String>,
    /// The file's mode, in octal. Default: `0644`.
    pub permissions: Option<String>,
    /// Whether the file is written only after users are created and packages installed.
    pub defer: Option<bool>,
}
