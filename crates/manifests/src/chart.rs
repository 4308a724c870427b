//! Packs the Helm chart. It carries the components as they are, and its templates adjust them.

use std::path::{Path, PathBuf};

use crate::{
    Error, PLACEHOLDER_IMAGE, PROVIDER,
    archive::{gzip, tar},
    list, read, write,
};

/// Each folder of `config`, and its place in the chart.
const FOLDERS: [(&str, &str); 5] = [
    ("chart", ""),
    ("chart/templates", "templates/"),
    ("", "components/"),
    ("crd", "components/"),
    ("monitoring", "monitoring/"),
];

/// Writes the packed chart into `out`, and returns its path.
pub fn pack(checkout: &Path, out: &Path, image: &str) -> Result<PathBuf, Error> {
    let version = env!("CARGO_PKG_VERSION");
    let mut files = Vec::new();
    for (folder, place) in FOLDERS {
        for path in list(&checkout.join("config").join(folder))? {
            let name = path.file_name().unwrap_or_default().display();
            let mut text = read(&path)?.replace(PLACEHOLDER_IMAGE, image);
            if path.ends_with("Chart.yaml") {
                text += &format!("version: {version}\nappVersion: v{version}\n");
            }
            files.push((format!("{PROVIDER}/{place}{name}"), text));
        }
    }
    let path = out.join(format!("{PROVIDER}-{version}.tgz"));
    let packed = tar(files.iter().map(|(name, text)| (&**name, 0o644, text.as_bytes())));
    write(
        &path,
        &packed.and_then(|all| gzip(&all)).map_err(|error| Error::Io(path.clone(), error))?,
    )?;
    Ok(path)
}
