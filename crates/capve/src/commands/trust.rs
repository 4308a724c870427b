//! The flags that say which certificate of Proxmox to trust, where the old provider trusted any.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use capve_proxmox::Fingerprint;
use clap::Args;
use serde_json::{Value, json};

use crate::files;

#[derive(Args)]
#[group(id = "trust")]
pub struct Options {
    /// Trust the certificates that this CA has signed, such as a copy of /etc/pve/pve-root-ca.pem
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Trust the certificate that has this SHA-256 fingerprint; it can be repeated
    #[arg(long, value_delimiter = ',')]
    fingerprint: Vec<Fingerprint>,
    /// Go on trusting any certificate, which lets anyone on the network take the token
    #[arg(long, conflicts_with_all = ["ca_file", "fingerprint"])]
    insecure_skip_verify: bool,
}

#[derive(Clone, Default)]
pub struct Trust {
    pub ca: Option<String>,
    pub fingerprints: Vec<Fingerprint>,
    pub skips_verification: bool,
}

impl Options {
    pub fn load(&self) -> Result<Trust> {
        let ca = self.ca_file.as_deref().map(files::read_text).transpose()?;
        ensure!(
            ca.as_ref().is_none_or(|pem| pem.contains("BEGIN CERTIFICATE")),
            "--ca-file has no certificate in PEM form; give a copy of /etc/pve/pve-root-ca.pem"
        );
        Ok(Trust {
            ca,
            fingerprints: self.fingerprint.clone(),
            skips_verification: self.insecure_skip_verify,
        })
    }
}

impl Trust {
    pub fn is_given(&self) -> bool {
        self.ca.is_some() || self.skips_verification || !self.fingerprints.is_empty()
    }

    /// The `serverRef.tls` of a server, or null. Verification that was on is never turned off.
    pub fn tls(&self, was_verified: bool) -> Value {
        if self.skips_verification && !was_verified {
            return json!({"insecureSkipVerify": true});
        }
        let fingerprints = Vec::from_iter(self.fingerprints.iter().map(Fingerprint::to_string));
        if fingerprints.is_empty() { Value::Null } else { json!({"fingerprints": fingerprints}) }
    }
}
