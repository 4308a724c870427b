//! Reads an image's preparation.

use std::{sync::Arc, time::Duration};

use capve_api::image::{self, Image};
use capve_cloudinit::{CloudConfig, build::quoted};
use capve_vm::{Preparation, PreparedImage, Source};
use serde_json::Value;

use crate::{
    SpecError,
    fields::{duration, given},
    source,
};

const FIELD: &str = "image.preparation.cloudConfig";
const HEADER: &str = "#cloud-config";
/// Room for a container runtime, Kubernetes and their container images.
const DISK: &str = "+4G";
const TIMEOUT: Duration = Duration::from_secs(1800);

/// Like `source`, with the image's preparation for the objects of `namespace` if it has one.
pub fn prepared_source(
    image: &Image,
    version: Option<&str>,
    namespace: &str,
    now: u64,
) -> Result<Source, SpecError> {
    let original = source(image, version, now)?;
    let (Some(stated), Source::Download(_) | Source::Volume(..)) = (&image.preparation, &original)
    else {
        return Ok(original);
    };
    let (cloud_config, keys) = cloud_config(stated)?;
    let preparation = Preparation {
        cloud_config,
        commands: commands(&keys)?,
        disk: given(&stated.disk).unwrap_or(DISK).to_owned(),
        kubernetes_version: version.map(String::from),
        timeout: duration(&stated.timeout).unwrap_or(TIMEOUT),
    };
    Ok(Source::Prepared(Arc::new(PreparedImage::new(original, preparation, namespace))))
}

/// The cloud-config with its header, and its keys. cloud-init would skip one that it cannot read, and succeed.
fn cloud_config(stated: &image::Preparation) -> Result<(String, CloudConfig), SpecError> {
    let invalid = |problem: &str| Err(SpecError::invalid(FIELD, problem));
    let text = stated.cloud_config.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let text = text.trim_start_matches('\n').trim_end();
    let first_line = text.lines().next().unwrap_or_default().trim();
    if first_line.starts_with("#!") {
        return invalid("it is a script; put that under `runcmd:`");
    }
    if first_line.replace(' ', "").starts_with("##template:") {
        return invalid(
            "it cannot be a template; commands have the version in $KUBERNETES_VERSION",
        );
    }
    match serde_saphyr::from_str(text) {
        Ok(Value::Object(keys)) if keys.contains_key("power_state") => {
            invalid("CAPVE shuts the builder down itself; remove power_state")
        }
        Ok(Value::Object(keys)) => match keys.keys().find_map(|key| spelling_of(key)) {
            Some(right) => {
                invalid(&format!("cloud-init knows that key only as {right}; write it so"))
            }
            None if first_line == HEADER => Ok((format!("{text}\n"), keys)),
            None => Ok((format!("{HEADER}\n{text}\n"), keys)),
        },
        Ok(_) => invalid("it must be cloud-config, with keys such as `packages:` and `runcmd:`"),
        // The parser's own message would quote the text, which may hold a password.
        Err(error) => {
            let line = error.location().map_or(1, |location| location.line());
            invalid(&format!("it is not valid YAML; correct line {line}"))
        }
    }
}

/// The list under `key`. cloud-init would drop anything else when it merges that with CAPVE's list.
fn list<'a>(keys: &'a CloudConfig, key: &str) -> Result<&'a [Value], SpecError> {
    match keys.get(key) {
        None | Some(Value::Null) => Ok(&[]),
        Some(Value::Array(entries)) => Ok(entries),
        Some(_) => {
            let problem = format!("{key} must be a list; begin each entry with `- `");
            Err(SpecError::invalid(FIELD, problem))
        }
    }
}

/// The entries of `runcmd`, each as a shell's command.
fn commands(keys: &CloudConfig) -> Result<Vec<String>, SpecError> {
    for key in ["bootcmd", "write_files", "packages"] {
        list(keys, key)?;
    }
    let word = |value: &Value| quoted(&value.as_str().map_or(value.to_string(), String::from));
    let mut commands = Vec::new();
    for (entry, number) in list(keys, "runcmd")?.iter().zip(1..) {
        match entry {
            Value::Null => {}
            Value::String(command) => commands.push(command.clone()),
            Value::Array(words) => commands.push(Vec::from_iter(words.iter().map(word)).join(" ")),
            _ => {
                let problem = format!("entry {number} of runcmd is not text; put it in quotes");
                return Err(SpecError::invalid(FIELD, problem));
            }
        }
    }
    Ok(commands)
}

/// cloud-init's spelling of a `key` that is spelt as in `cloudInit.user`, which it would ignore.
fn spelling_of(key: &str) -> Option<&'static str> {
    match key {
        "runCmd" => Some("runcmd"),
        "writeFiles" => Some("write_files"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(text: &str) -> Result<Source, String> {
        let image = json!({"url": "https://a.example/a.img", "preparation": {"cloudConfig": text}});
        prepared_source(&serde_json::from_value(image).unwrap(), Some("v1.36.3"), "ns", 0)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_missing_header_and_an_editors_habits_give_the_same_image() {
        let clean = read("#cloud-config\npackages: [a]\n");
        assert!(matches!(clean, Ok(Source::Prepared(_))));
        for typed in
            ["packages: [a]", "\u{feff}#cloud-config\r\npackages: [a]\r\n\r\n", "\npackages: [a] "]
        {
            assert_eq!(read(typed), clean, "{typed:?}");
        }
    }

    #[test]
    fn a_command_may_be_a_list_of_words() {
        let source = read("runcmd: [a && b, null, [sleep, 5, \"it's\"]]").unwrap();
        let commands = &source.prepared().unwrap().preparation.commands;
        assert_eq!(commands, &["a && b", r"'sleep' '5' 'it'\''s'"]);
    }

    #[test]
    fn what_cloud_init_would_skip_is_refused_and_not_quoted() {
        for (text, remedy) in [
            ("#!/bin/sh\nsecret", "under `runcmd:`"),
            ("## template: jinja\n#cloud-config\na: secret", "$KUBERNETES_VERSION"),
            ("a: b\nruncmd: [secret\n", "not valid YAML"),
            ("apt-get install secret", "must be cloud-config"),
            ("runCmd: [secret]", "only as runcmd"),
            ("runcmd: |\n  secret", "runcmd must be a list"),
            ("bootcmd: secret", "bootcmd must be a list"),
            ("runcmd:\n- a\n- echo a: secret", "entry 2 of runcmd"),
            ("power_state: {mode: secret}", "remove power_state"),
        ] {
            let message = read(text).unwrap_err();
            assert!(message.contains(remedy) && !message.contains("secret"), "{message}");
        }
    }
}
