//! Builds the cluster templates and the ClusterClass from `templates/src`. Each folder there is a flavour, whose parts
//! replace those of the same name.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{Error, PROVIDER, read, variable_schema};

const WHOLE: &str = "cluster-template";

pub fn render(templates: &Path) -> Result<Vec<(PathBuf, String)>, Error> {
    let common = templates.join("src");
    let whole = format!("{WHOLE}.yaml");
    let mut rendered = vec![(templates.join(&whole), expand(&whole, &common, &common)?)];
    let entries = fs::read_dir(&common).map_err(|error| Error::Io(common.clone(), error))?;
    for flavour in entries.flatten().filter(|entry| entry.path().is_dir()) {
        let path = templates.join(format!("{WHOLE}-{}.yaml", flavour.file_name().display()));
        rendered.push((path, expand(&whole, &flavour.path(), &common)?));
    }
    let class = expand("clusterclass.yaml", &common.join("topology"), &common)?;
    rendered.push((templates.join(format!("clusterclass-{PROVIDER}.yaml")), with_defaults(&class)));
    Ok(rendered)
}

/// Replaces each variable with its default. Clusters share a ClusterClass, so it must not take one
/// cluster's values. kubectl can then apply it too.
fn with_defaults(text: &str) -> String {
    let mut parts = text.split("${");
    let start = parts.next().unwrap_or_default().to_owned();
    let filled = parts.fold(start, |all, part| match part.split_once(":=") {
        Some((_, rest)) => all + &rest.replacen('}', "", 1),
        None => all + "${" + part,
    });
    filled.replace("$$", "$")
}

/// The part `name`, with each `#include <part>` line replaced by that part, indented as the line was.
/// A `#schema <kind> <field>` line is replaced by the schema of that field.
fn expand(name: &str, flavour: &Path, common: &Path) -> Result<String, Error> {
    let path = Some(flavour.join(name)).filter(|own| own.exists()).unwrap_or(common.join(name));
    let text = read(&path)?;
    if path.extension().is_some_and(|extension| extension == "sh") {
        // A script's variables are the shell's, not clusterctl's.
        return Ok(text.replace('$', "$$"));
    }
    let mut expanded = String::new();
    for line in text.split_inclusive('\n') {
        let text = line.trim_start();
        let indent = &line[..line.len() - text.len()];
        let part = match text.trim_end().split_once(' ') {
            Some(("#include", name)) => expand(name, flavour, common)?,
            Some(("#schema", field)) => variable_schema::render(field)?,
            _ => {
                expanded += line;
                continue;
            }
        };
        for included in part.split_inclusive('\n') {
            expanded += if included == "\n" { "" } else { indent };
            expanded += included;
        }
    }
    Ok(expanded)
}
