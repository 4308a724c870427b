//! The README and the pages under `docs`.

use std::{fs, path::PathBuf};

use super::labs;

pub fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(labs::checkout().join("docs")).unwrap().map(|it| it.unwrap().path());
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
