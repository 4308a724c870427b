//! The README and the pages under `docs`.

use std::{fs, path::PathBuf};

use capve_e2e::proxmox::Proxmox;
use regex::Regex;

use super::labs;

pub fn pages() -> Vec<(PathBuf, String)> {
    let folders =
        ["docs", "docs/guides"].map(|it| fs::read_dir(labs::checkout().join(it)).unwrap());
    let docs = folders.into_iter().flatten().map(|it| it.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let read = |path| (fs::read_to_string(&path).unwrap(), path);
    pages
        .chain([labs::checkout().join("README.md")])
        .map(read)
        .map(|(text, path)| (path, text))
        .collect()
}

pub fn yaml_blocks(page: &str) -> Vec<&str> {
    page.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}

/// The example of a production cluster, with the endpoint and the image of a simulated Proxmox.
pub fn production_example(url: &str, proxmox: &Proxmox) -> String {
    let example = fs::read_to_string(labs::checkout().join("docs/examples/production.yaml"));
    let hosts = Regex::new(r"https://pve\d\.example:8006").unwrap();
    hosts
        .replace_all(&example.unwrap(), url)
        .replace(&"0123456789abcdef".repeat(4), &proxmox.image_checksum())
}
