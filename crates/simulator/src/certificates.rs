//! The cluster's CA and the certificate that its first node serves (`PVE::Cluster::Setup`).

use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use sha2::{Digest, Sha256};

pub(crate) struct Certificates {
    pub ca: Certificate,
    pub leaf: Certificate,
    pub leaf_key: KeyPair,
}

impl Certificates {
    pub fn generate(node: &str) -> Result<Self, rcgen::Error> {
        // Like the CAs of all but the newest releases, this one has no key usage.
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, "Proxmox Virtual Environment");
        ca.distinguished_name
            .push(DnType::OrganizationalUnitName, uuid::Uuid::new_v4().to_string());
        ca.distinguished_name.push(DnType::OrganizationName, "PVE Cluster Manager CA");
        let ca_key = KeyPair::generate()?;

        let mut leaf =
            CertificateParams::new(["127.0.0.1", "::1", "localhost", node].map(String::from))?;
        leaf.distinguished_name.push(DnType::CommonName, node);
        let leaf_key = KeyPair::generate()?;
        Ok(Self {
            leaf: leaf.signed_by(&leaf_key, &Issuer::from_params(&ca, &ca_key))?,
            ca: ca.self_signed(&ca_key)?,
            leaf_key,
        })
    }
}

pub(crate) fn fingerprint(certificate: &Certificate) -> String {
    let digest = Sha256::digest(certificate.der());
    digest.iter().map(|byte| format!("{byte:02X}")).collect::<Vec<_>>().join(":")
}
