//! Builds each `templates/src/cluster-template*.yaml` from the parts that it includes.

use std::path::{Path, PathBuf};

use crate::{Error, list, read};

pub fn render(templates: &Path) -> Result<Vec<(PathBuf, String)>, Error> {
    let mut rendered = Vec::new();
    for source in list(&templates.join("src"))? {
        let name = source.file_name().unwrap_or_default();
        if name.to_string_lossy().starts_with("cluster-template") {
            rendered.push((templates.join(name), expand(&source)?));
        }
    }
    Ok(rendered)
}

/// Replaces each `#include <file>` line with that file, indented as the line was.
fn expand(path: &Path) -> Result<String, Error> {
    let text = read(path)?;
    if path.extension().is_some_and(|extension| extension == "sh") {
        // A script's variables are the shell's, not clusterctl's.
        return Ok(text.replace('$', "$$"));
    }
    let mut expanded = String::new();
    for line in text.split_inclusive('\n') {
        let Some((indent, name)) =
            line.split_once("#include ").filter(|(indent, _)| indent.trim().is_empty())
        else {
            expanded += line;
            continue;
        };
        for included in expand(&path.with_file_name(name.trim()))?.split_inclusive('\n') {
            expanded += if included == "\n" { "" } else { indent };
            expanded += included;
        }
    }
    Ok(expanded)
}
