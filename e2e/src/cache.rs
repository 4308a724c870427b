//! A cache outside the checkout, for what takes long to build.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

pub fn root() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("capve"))
}

/// The folder that `build` has filled from these `inputs`, now or earlier. Several processes may ask at once.
pub fn folder(
    name: &str,
    inputs: &[&str],
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder =
        root()?.join(format!("{name}-{}", hex::encode(&Sha256::digest(inputs.concat())[..6])));
    fs::create_dir_all(root()?).with_context(|| format!("cannot create {}", folder.display()))?;
    let lock = fs::File::create(folder.with_extension("lock"))?;
    lock.lock()?;
    if !folder.join("complete").exists() {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        build(&folder)?;
        fs::write(folder.join("complete"), "")?;
    }
    Ok(folder)
}

/// Runs a build step with its errors and progress on our standard error, and returns its output.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
