//! Puts together the folder that users install from.

use std::{fs, path::Path};

use sha2::{Digest, Sha256};

use crate::{Error, PROVIDER, chart, image, list, write, write_repository};

pub const IMAGE_FILE: &str = "capve-image.tar";

/// Writes a release into `out`, an absolute path. A static `program` is added, with its image.
pub fn assemble(
    checkout: &Path,
    out: &Path,
    image_name: &str,
    program: Option<&Path>,
) -> Result<(), Error> {
    let is_plain = image_name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:".contains(c));
    if !(is_plain && image_name.rsplit_once('/').is_some_and(|(_, name)| name.contains(':'))) {
        return Err(Error::ImageName);
    }
    let components = write_repository(checkout, out, image_name)?;
    let mut files = list(components.parent().unwrap_or(out))?;
    files.push(chart::pack(checkout, out, image_name)?);

    // clusterctl wants an absolute path, and fills in variables.
    let inside = components.strip_prefix(out).unwrap_or(&components).display();
    let url = format!("${{CAPVE_RELEASE:={}}}/{inside}", out.display());
    let config = format!(
        "# Set CAPVE_RELEASE to this folder if it has been moved.\nproviders:\n  - name: {PROVIDER}\n    type: InfrastructureProvider\n    url: {url:?}\n"
    );
    files.push(out.join("clusterctl.yaml"));
    write(&out.join("clusterctl.yaml"), &config)?;

    if let Some(path) = program {
        let io = |error| Error::Io(path.to_owned(), error);
        let bytes = fs::read(path).map_err(io)?;
        let architecture =
            image::architecture(&bytes).ok_or_else(|| Error::Program(path.to_owned()))?;
        let copy = out.join(format!("capve-linux-{architecture}"));
        fs::copy(path, &copy).map_err(io)?;
        write(
            &out.join(IMAGE_FILE),
            &image::archive(&bytes, architecture, image_name).map_err(io)?,
        )?;
        files.extend([copy, out.join(IMAGE_FILE)]);
    }

    let mut sums = String::new();
    for path in files {
        let bytes = fs::read(&path).map_err(|error| Error::Io(path.clone(), error))?;
        let name = path.strip_prefix(out).unwrap_or(&path).display();
        sums += &format!("{}  {name}\n", hex::encode(Sha256::digest(bytes)));
    }
    write(&out.join("SHA256SUMS"), &sums)
}
