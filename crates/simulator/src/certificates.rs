//! The cluster's CA and its nodes' certificates (`PVE::Cluster::Setup`), and a stand-in for ACME.

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc};

use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair,
    PKCS_ECDSA_P256_SHA256,
};
use rustls::{
    crypto::aws_lc_rs::sign::any_supported_type, pki_types::PrivateKeyDer, sign::CertifiedKey,
};
use sha2::{Digest, Sha256};

use crate::SetupError;

pub(crate) struct Certificates {
    pub cluster_ca: Authority,
    /// The CA that the nodes list, once it is no longer the one that signed their certificates.
    pub renewed_ca: Option<Authority>,
    /// A stand-in for a CA that the system trusts.
    pub public_ca: Authority,
    nodes: BTreeMap<String, NodeCertificates>,
}

pub(crate) struct Authority {
    pub certificate: Certificate,
    issuer: Issuer<'static, KeyPair>,
}

struct NodeCertificates {
    address: Ipv4Addr,
    own: Leaf,
    /// `pveproxy-ssl.pem`, which is served in place of its own.
    custom: Option<Leaf>,
}

#[derive(Clone)]
pub(crate) struct Leaf {
    pub certificate: Certificate,
    pub key: Arc<CertifiedKey>,
}

impl Authority {
    /// Makes a CA with no key usage, like those of all but the newest releases.
    pub fn generate(name: &str) -> Result<Self, SetupError> {
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, name);
        ca.distinguished_name
            .push(DnType::OrganizationalUnitName, uuid::Uuid::new_v4().to_string());
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        Ok(Self { certificate: ca.self_signed(&key)?, issuer: Issuer::new(ca, key) })
    }

    fn issue(&self, node: &str, address: Ipv4Addr) -> Result<Leaf, SetupError> {
        let names = ["127.0.0.1", "::1", "localhost", node, &address.to_string()].map(String::from);
        let mut leaf = CertificateParams::new(names)?;
        leaf.distinguished_name.push(DnType::CommonName, node);
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = leaf.signed_by(&key, &self.issuer)?;
        let signer = any_supported_type(&PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        let key = CertifiedKey::new(vec![certificate.der().clone()], signer).into();
        Ok(Leaf { certificate, key })
    }
}

impl Certificates {
    pub const CLUSTER_CA: &str = "Proxmox Virtual Environment";

    pub fn generate(nodes: impl Iterator<Item = (String, Ipv4Addr)>) -> Result<Self, SetupError> {
        let (cluster_ca, mut issued) = (Authority::generate(Self::CLUSTER_CA)?, BTreeMap::new());
        for (node, address) in nodes {
            let own = cluster_ca.issue(&node, address)?;
            issued.insert(node, NodeCertificates { address, own, custom: None });
        }
        let public_ca = Authority::generate("Simulated public CA")?;
        Ok(Self { cluster_ca, renewed_ca: None, public_ca, nodes: issued })
    }

    /// Gives every node a new certificate: from the public CA if `by_acme`, and else its own.
    pub fn renew(&mut self, by_acme: bool) -> Result<(), SetupError> {
        for (name, node) in &mut self.nodes {
            if by_acme {
                node.custom = Some(self.public_ca.issue(name, node.address)?);
            } else {
                node.own = self.cluster_ca.issue(name, node.address)?;
            }
        }
        Ok(())
    }

    /// The certificate that the node's API serves.
    pub fn served(&self, node: &str) -> Option<Leaf> {
        self.nodes.get(node).map(|node| node.custom.as_ref().unwrap_or(&node.own).clone())
    }

    /// The certificates on `node`, by the names of their files.
    pub fn files(&self, node: &str) -> Vec<(&'static str, Certificate)> {
        let ca = self.renewed_ca.as_ref().unwrap_or(&self.cluster_ca);
        let mut files = vec![("pve-root-ca.pem", ca.certificate.clone())];
        if let Some(NodeCertificates { own, custom, .. }) = self.nodes.get(node) {
            files.push(("pve-ssl.pem", own.certificate.clone()));
            files.extend(custom.iter().map(|leaf| ("pveproxy-ssl.pem", leaf.certificate.clone())));
        }
        files
    }
}

pub(crate) fn fingerprint(certificate: &Certificate) -> String {
    let digest = Sha256::digest(certificate.der());
    digest.iter().map(|byte| format!("{byte:02X}")).collect::<Vec<_>>().join(":")
}
