//! Packs a static program as an OCI image, with no container engine. The same input gives the same bytes.

use std::io;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    VERSION,
    archive::{gzip, tar},
};

/// The image's user and group. They are numeric so that Kubernetes can verify runAsNonRoot.
const USER: &str = "65532:65532";

/// The architecture of an ELF program, by the name that images use.
pub fn architecture(program: &[u8]) -> Option<&'static str> {
    match (program.get(..4)?, program.get(18..20)?) {
        (b"\x7fELF", [0x3e, 0]) => Some("amd64"),
        (b"\x7fELF", [0xb7, 0]) => Some("arm64"),
        _ => None,
    }
}

/// An OCI layout in a tar file. With its `manifest.json`, `docker load` and `crane push` take it too.
pub fn archive(program: &[u8], architecture: &str, name: &str) -> io::Result<Vec<u8>> {
    let files = tar([
        ("capve", 0o755, program),
        ("etc/", 0o755, &[]),
        // The lookups that a static glibc has built in.
        ("etc/nsswitch.conf", 0o644, b"hosts: files dns\n"),
        ("etc/ssl/", 0o755, &[]),
        ("etc/ssl/certs/", 0o755, &[]),
        ("etc/ssl/certs/ca-certificates.crt", 0o644, public_authorities().as_bytes()),
    ])?;
    let layer = gzip(&files)?;

    let labels = json!({
        "org.opencontainers.image.title": "capve", "org.opencontainers.image.version": VERSION,
        "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
    });
    let config = json!({
        "architecture": architecture, "os": "linux",
        "config": {"User": USER, "Entrypoint": ["/capve"], "Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": [digest(&files)]},
    })
    .to_string();
    let manifest = json!({
        "schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": descriptor("config.v1+json", config.as_bytes()),
        "layers": [descriptor("layer.v1.tar+gzip", &layer)],
    })
    .to_string();
    let mut entry = descriptor("manifest.v1+json", manifest.as_bytes());
    entry["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});

    let blobs = [config.as_bytes(), &layer, manifest.as_bytes()];
    let paths = blobs.map(|blob| format!("blobs/{}", digest(blob).replace(':', "/")));
    let index = json!({"schemaVersion": 2, "manifests": [entry]}).to_string();
    let for_docker =
        json!([{"Config": paths[0], "Layers": [paths[1]], "RepoTags": [name]}]).to_string();
    let head: [(&str, u32, &[u8]); 5] = [
        ("oci-layout", 0o644, br#"{"imageLayoutVersion":"1.0.0"}"#),
        ("index.json", 0o644, index.as_bytes()),
        ("manifest.json", 0o644, for_docker.as_bytes()),
        ("blobs/", 0o755, &[]),
        ("blobs/sha256/", 0o755, &[]),
    ];
    tar(head
        .into_iter()
        .chain(paths.iter().zip(blobs).map(|(path, blob)| (path.as_str(), 0o644, blob))))
}

/// Mozilla's root CAs in PEM form. The build host's list is not used: it may have private CAs.
fn public_authorities() -> String {
    let certificates = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
    certificates.map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.to_vec()))).collect()
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(bytes), "size": bytes.len()})
}
