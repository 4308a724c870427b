//! `capve convert`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::Value;

use super::{
    Exit,
    capmox::{self, Converted, Settings, lookup::is_capmox},
    findings::{self, Finding},
    manifest::objects::{self, kind},
    output, trust,
};
use crate::files;

const OLD_VERSION_PREFIX: &str = "infrastructure.cluster.x-k8s.io/v1alpha";

#[derive(Args)]
pub struct Options {
    /// A file to convert; - is standard input. Give all files of a cluster and its class at once
    #[arg(short, long, required = true, num_args = 1..)]
    file: Vec<PathBuf>,
    /// Rewrite the files, and print nothing. With an obstacle, no file is written
    #[arg(short, long)]
    write: bool,
    /// The URL of Proxmox, for a cluster whose Secret is not among the files
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The name of the ProxmoxCluster that Cluster API has made for a Cluster with a class
    #[arg(long, value_name = "CLUSTER=NAME", value_parser = name_pair)]
    proxmox_cluster: Vec<(String, String)>,
    #[command(flatten)]
    trust: trust::Options,
}

fn name_pair(text: &str) -> Result<(String, String), &'static str> {
    let pair =
        text.split_once('=').filter(|(cluster, name)| !cluster.is_empty() && !name.is_empty());
    pair.map(|(cluster, name)| (cluster.to_owned(), name.to_owned())).ok_or("expected CLUSTER=NAME")
}

/// One document of a YAML stream. Its text is kept, with its comments, unless its objects change.
struct Document {
    text: String,
    objects: Vec<Value>,
}

fn documents(stream: &str) -> Result<Vec<Document>> {
    let mut texts = vec![String::new()];
    for line in stream.split_inclusive('\n') {
        let is_start = line
            .strip_prefix("---")
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace));
        match texts.last_mut() {
            Some(text) if !is_start => *text += line,
            _ => texts.push(line.to_owned()),
        }
    }
    let (mut documents, mut lines_before) = (Vec::new(), 0);
    for text in texts {
        // The empty lines give an error the right line number.
        let objects = match objects::parse(&("\n".repeat(lines_before) + &text)) {
            Ok(objects) => objects,
            // A template's variable can stand where YAML allows none, as in `[${KEYS}]`.
            Err(_) if text.contains("${") && !text.contains(OLD_VERSION_PREFIX) => Vec::new(),
            Err(error) if text.contains("${") => {
                bail!("{error}; fill its variables in with `clusterctl generate yaml`")
            }
            Err(error) => return Err(error),
        };
        lines_before += text.lines().count();
        documents.push(Document { text, objects });
    }
    Ok(documents)
}

/// The objects that take the place of `old` in a manifest.
fn replacement(old: &Value, Converted { mut object, added }: Converted) -> Vec<Value> {
    if kind(old) == "Secret" && !added.is_empty() {
        return added;
    }
    if let Some(fields) = object.as_object_mut().filter(|_| is_capmox(old)) {
        fields.remove("status");
    }
    [object].into_iter().chain(added).collect()
}

/// `objects` as YAML. A value with a variable keeps the quotes that it has in `source`, as it might
/// otherwise be a number once that is filled in.
fn serialize(objects: &[Value], source: &str) -> Result<String> {
    /// No plain scalar can begin with this.
    const MARK: &str = "@capve-quoted@";
    fn mark(value: &mut Value, source: &str) {
        match value {
            Value::Object(fields) => fields.values_mut().for_each(|field| mark(field, source)),
            Value::Array(list) => list.iter_mut().for_each(|item| mark(item, source)),
            Value::String(text) if text.starts_with("${") => {
                let is_quoted = |quote| source.contains(&format!("{quote}{text}{quote}"));
                if is_quoted('"') || is_quoted('\'') {
                    text.insert_str(0, MARK);
                }
            }
            _ => {}
        }
    }
    let mut text = String::new();
    for mut object in objects.iter().cloned() {
        mark(&mut object, source);
        text += &format!("---\n{}", serde_saphyr::to_string(&object)?.replace(MARK, ""));
    }
    Ok(text)
}

/// Whether a document is a Kustomization that may patch one of CAPMOX's kinds.
fn may_patch_old_kinds(document: &Document) -> bool {
    let text = &document.text;
    ["ProxmoxMachine", "ProxmoxCluster"].iter().any(|kind| text.contains(kind))
        && document.objects.iter().any(|object| kind(object) == "Kustomization")
}

pub fn run(options: Options) -> Result<Exit> {
    ensure!(
        !options.write || options.file.iter().all(|path| path.as_os_str() != "-"),
        "--write cannot rewrite standard input; name the file"
    );
    let mut files = Vec::new();
    for path in &options.file {
        let read = documents(&files::read_text(path)?);
        files.push((path, read.with_context(|| format!("cannot use {}", path.display()))?));
    }
    let all =
        Vec::from_iter(files.iter().flat_map(|(_, file)| file).flat_map(|it| it.objects.clone()));
    ensure!(
        all.iter().any(|object| !kind(object).is_empty()),
        "there is no Kubernetes object to convert; give the manifests of a cluster"
    );
    let settings = Settings {
        trust: options.trust.load()?,
        endpoint: options.endpoint,
        proxmox_clusters: options.proxmox_cluster.into_iter().collect(),
        is_complete: false,
    };
    let mut conversion = capmox::convert(&all, &settings);

    let mut results = conversion.results.into_iter();
    let mut texts = Vec::new();
    for (path, documents) in &files {
        let (mut text, mut has_changed) = (String::new(), false);
        for document in documents {
            if may_patch_old_kinds(document) {
                let note = format!(
                    "{} names CAPMOX's kinds; rewrite its patches of them by hand",
                    path.display()
                );
                conversion.findings.push(Finding::note(note));
            }
            let pairs = document.objects.iter().zip(results.by_ref());
            let new = Vec::from_iter(pairs.flat_map(|(old, result)| replacement(old, result)));
            if new == document.objects {
                text += &document.text;
                continue;
            }
            has_changed = true;
            text += &serialize(&new, &document.text)?;
        }
        texts.push((path, text, has_changed));
    }

    eprint!("{}", findings::describe(&conversion.findings));
    let has_obstacle = conversion.findings.iter().any(Finding::is_obstacle);
    if texts.iter().all(|(.., has_changed)| !has_changed) {
        eprintln!("Nothing here is CAPMOX's, so nothing has changed.");
    }
    for (index, (path, text, has_changed)) in texts.into_iter().enumerate() {
        if !options.write {
            let separator = if index > 0 && !text.starts_with("---") { "---\n" } else { "" };
            let ending = if text.ends_with('\n') { "" } else { "\n" };
            output::print(format_args!("{separator}{text}{ending}"))?;
        } else if has_changed && !has_obstacle {
            fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(if has_obstacle { Exit::Found } else { Exit::Well })
}
