//! Which server certificates are trusted.

use std::{
    fmt,
    str::FromStr,
    sync::{Arc, OnceLock},
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, OtherError, RootCertStore,
    SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use sha2::{Digest, Sha256};

use crate::{
    InvalidValue,
    ids::{format_octets, parse_octets},
};

/// The SHA-256 of a certificate, as Proxmox shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Fingerprint(pub [u8; 32]);

impl FromStr for Fingerprint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        parse_octets(text)
            .map(Self)
            .ok_or_else(|| InvalidValue::new(text, "a SHA-256 fingerprint of 32 hex pairs"))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_octets(&self.0).to_uppercase())
    }
}

/// A certificate passes if it has one of the fingerprints, or if the CA signed it for the
/// endpoint's name. With neither given, the system's CAs decide.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trust {
    pub ca_pem: Option<String>,
    pub fingerprints: Vec<Fingerprint>,
    pub skip_verification: bool,
}

/// Where the fingerprint of the first certificate that a server shows is left.
pub(crate) type Presented = Arc<OnceLock<Fingerprint>>;

impl Trust {
    pub(crate) fn client_config(&self, presented: Presented) -> Result<ClientConfig, InvalidValue> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = Verifier {
            roots: self.roots()?,
            trust: self.clone(),
            presented,
            algorithms: provider.signature_verification_algorithms,
        };
        Ok(ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|_| InvalidValue::unquoted("the TLS library", "able to speak TLS 1.2"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth())
    }

    fn roots(&self) -> Result<RootCertStore, InvalidValue> {
        let mut roots = RootCertStore::empty();
        match &self.ca_pem {
            Some(pem) => {
                roots.add_parsable_certificates(
                    CertificateDer::pem_slice_iter(
                        pem.trim_start_matches('\u{feff}').trim_start().as_bytes(),
                    )
                    .flatten(),
                );
                if roots.is_empty() {
                    return Err(InvalidValue::unquoted("the CA", "a certificate in PEM form"));
                }
            }
            None if self.fingerprints.is_empty() && !self.skip_verification => {
                roots = public_roots();
            }
            None => {}
        }
        Ok(roots)
    }
}

/// Why a certificate was refused, with what the user needs in order to trust it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}{}", .presented.map(|it| format!("; its SHA-256 fingerprint is {it}")).unwrap_or_default())]
pub struct Untrusted {
    problem: String,
    presented: Option<Fingerprint>,
    /// Whether the system's CAs would take it, as they do a certificate from ACME.
    pub is_public: bool,
}

/// The verifier's refusal, if that is what `error` is.
pub(crate) fn refusal(error: &rustls::Error) -> Option<Untrusted> {
    let rustls::Error::InvalidCertificate(problem) = error else { return None };
    match problem {
        CertificateError::Other(other) if let Some(own) = other.0.downcast_ref::<Untrusted>() => {
            Some(own.clone())
        }
        _ => Some(Untrusted { problem: problem.to_string(), presented: None, is_public: false }),
    }
}

fn public_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    trust: Trust,
    presented: Presented,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn explain(&self, error: rustls::Error) -> String {
        use CertificateError::{BadSignature, UnknownIssuer};
        match error {
            _ if self.trust.ca_pem.is_none() && !self.trust.fingerprints.is_empty() => {
                "it has none of the given fingerprints".to_owned()
            }
            rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
                let signer = if self.trust.ca_pem.is_some() { "the given" } else { "a public" };
                format!("it is not signed by {signer} CA")
            }
            other => refusal(&other).map_or_else(|| other.to_string(), |it| it.to_string()),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let presented = Fingerprint(Sha256::digest(leaf).into());
        self.presented.get_or_init(|| presented);
        if self.trust.skip_verification || self.trust.fingerprints.contains(&presented) {
            return Ok(ServerCertVerified::assertion());
        }
        let signed_by = |roots: &RootCertStore| {
            let leaf = ParsedCertificate::try_from(leaf)?;
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &leaf,
                roots,
                intermediates,
                now,
                algorithms,
            )?;
            Ok(leaf)
        };
        let Err(error) = signed_by(&self.roots).and_then(|leaf| verify_server_name(&leaf, name))
        else {
            return Ok(ServerCertVerified::assertion());
        };
        let is_public = signed_by(&public_roots()).is_ok();
        let refusal =
            Untrusted { problem: self.explain(error), presented: Some(presented), is_public };
        Err(CertificateError::Other(OtherError(Arc::new(refusal))).into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
