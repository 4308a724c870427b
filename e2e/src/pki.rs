//! Certificates for the lab's servers and clients.

use std::{fs, path::Path};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256,
};

/// A certificate and its key, in PEM form.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

/// A key on P-256. An API server verifies the client's certificate at every request, and is many
/// times slower with rcgen's default, P-384.
pub fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}

impl Pair {
    pub fn authority(name: &str) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let key = new_key()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// A certificate from this authority for a server at `host`.
    pub fn server(&self, host: &str) -> Result<Self> {
        self.issue(CertificateParams::new([host.to_owned()])?)
    }

    /// A certificate from this authority that may do anything in Kubernetes.
    pub fn administrator(&self) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "lab");
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        self.issue(params)
    }

    /// Writes `<name>.crt` and `<name>.key`.
    pub fn write(&self, folder: &Path, name: &str) -> Result<()> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join(format!("{name}.crt")), &self.certificate)?;
        Ok(fs::write(folder.join(format!("{name}.key")), &self.key)?)
    }

    fn issue(&self, params: CertificateParams) -> Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let key = new_key()?;
        Ok(Self { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }
}
