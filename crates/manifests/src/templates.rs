//! Builds the cluster templates and the ClusterClass from `templates/src`. The parts there make the
//! flavour `dhcp`. Each folder is another flavour, whose parts replace those of the same name.
//! The folder `identity` gives every flavour a second form, which holds no credentials.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{Error, PROVIDER, read, variable_schema};

const WHOLE: &str = "cluster-template";
const IDENTITY: &str = "identity";

pub fn render(templates: &Path) -> Result<Vec<(PathBuf, String)>, Error> {
    let common = templates.join("src");
    let mut flavours = vec!["dhcp".to_owned()];
    let entries = fs::read_dir(&common).map_err(|error| Error::Io(common.clone(), error))?;
    for entry in entries.flatten().filter(|it| it.path().is_dir() && it.file_name() != IDENTITY) {
        flavours.push(entry.file_name().display().to_string());
    }
    let mut rendered = Vec::new();
    for flavour in flavours {
        let name =
            if flavour == "default" { WHOLE.to_owned() } else { format!("{WHOLE}-{flavour}") };
        let folders = [common.join(IDENTITY), common.join(flavour), common.clone()];
        for (name, folders) in [(format!("{name}-{IDENTITY}"), &folders[..]), (name, &folders[1..])]
        {
            let text = expand(&format!("{WHOLE}.yaml"), folders)?;
            rendered.push((templates.join(format!("{name}.yaml")), text));
        }
    }
    let class = expand("clusterclass.yaml", &[common.join("topology"), common])?;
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

/// The part that `call` names, from the first of `folders` that has it, with each `#include <part>` line replaced by that part, indented as
/// the line was. Words after a part's name replace `@1`, `@2` and so on in it.
/// A `#schema <kind> <field>` line is replaced by the schema of that field.
fn expand(call: &str, folders: &[PathBuf]) -> Result<String, Error> {
    let (name, arguments) = call.split_once(' ').unwrap_or((call, ""));
    let path = folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
    let path = path.unwrap_or_else(|| name.into());
    let mut text = read(&path)?;
    for (argument, number) in arguments.split_whitespace().zip(1..) {
        text = text.replace(&format!("@{number}"), argument);
    }
    if path.extension().is_some_and(|extension| extension == "sh") {
        // A script's variables are the shell's, not clusterctl's.
        return Ok(text.replace('$', "$$"));
    }
    let mut expanded = String::new();
    for line in text.split_inclusive('\n') {
        let text = line.trim_start();
        let indent = &line[..line.len() - text.len()];
        let part = match text.trim_end().split_once(' ') {
            Some(("#include", call)) => expand(call, folders)?,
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
