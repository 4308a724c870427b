//! Reads a NoCloud seed as cloud-init would.

use std::io::Cursor;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hadris_iso::read::IsoImage;
use mail_parser::{MessageParser, MimeHeaders};
use minijinja::{Environment, UndefinedBehavior};
use serde_json::{Map, Value, json};

/// Where ISO 9660 keeps the volume's label.
const LABEL: std::ops::Range<usize> = 0x8028..0x8048;

pub struct Seed {
    pub meta_data: Value,
    pub network_config: Value,
    /// Every part of the user-data, rendered and merged.
    pub cloud_config: Map<String, Value>,
    /// Each part as cloud-config text, rendered.
    pub parts: Vec<String>,
}

impl Seed {
    /// Whether cloud-init would take the medium for a seed.
    pub fn is_labelled(medium: &[u8]) -> bool {
        medium
            .get(LABEL)
            .is_some_and(|label| [b"cidata", b"CIDATA"].iter().any(|it| label.trim_ascii() == *it))
    }

    /// One file of a seed image.
    pub fn extract(iso: &[u8], name: &str) -> Result<Vec<u8>> {
        ensure!(Self::is_labelled(iso), "the image is not labelled cidata");
        let image =
            IsoImage::open(Cursor::new(iso.to_vec())).map_err(|error| anyhow!("{error}"))?;
        let entry = image
            .find_path(name)
            .ok()
            .flatten()
            .with_context(|| format!("the seed has no {name}"))?;
        image.read_file(&entry).map_err(|error| anyhow!("{error}"))
    }

    pub fn read(iso: &[u8]) -> Result<Self> {
        let meta_data: Value = serde_saphyr::from_slice(&Self::extract(iso, "meta-data")?)?;
        let user_data = Self::extract(iso, "user-data")?;
        if matches!(user_data.trim_ascii(), b"" | b"#cloud-config") {
            let network = Self::extract(iso, "network-config").unwrap_or_default();
            let network_config = serde_saphyr::from_slice(&network).unwrap_or_default();
            return Ok(Self {
                meta_data,
                network_config,
                cloud_config: Map::new(),
                parts: Vec::new(),
            });
        }
        let message =
            MessageParser::new().parse(&user_data).context("the user-data is not MIME")?;

        let (mut cloud_config, mut parts) = (Map::new(), Vec::new());
        for part in message.parts.iter().filter(|part| !part.is_multipart()) {
            let text = str::from_utf8(part.contents())?;
            let text = match part.content_type().and_then(|kind| kind.subtype()) {
                Some("jinja2") => render(text, &meta_data)?,
                Some("cloud-config") => text.to_owned(),
                other => bail!("a part has the type {other:?}"),
            };
            ensure!(text.trim_start().starts_with("#cloud-config"), "a part is not cloud-config");
            let appends = part.headers.iter().any(|header| {
                header.name() == "Merge-Type"
                    && header.value.as_text().is_some_and(|how| how.contains("list(append)"))
            });
            merge(
                &mut cloud_config,
                serde_saphyr::from_str::<Option<_>>(&text)?.unwrap_or_default(),
                appends,
            );
            parts.push(text);
        }
        Ok(Self {
            meta_data,
            network_config: serde_saphyr::from_slice(&Self::extract(iso, "network-config")?)?,
            cloud_config,
            parts,
        })
    }

    /// The content of a file in `write_files`.
    pub fn file(&self, path: &str) -> Option<&str> {
        self.list("write_files").rfind(|file| file["path"] == path)?["content"].as_str()
    }

    /// Whether `text` occurs in a `runcmd` entry, or in a written file that one names.
    pub fn runs(&self, text: &str) -> bool {
        let commands = self.cloud_config.get("runcmd").map(Value::to_string).unwrap_or_default();
        let mut scripts = self
            .list("write_files")
            .filter(|file| file["path"].as_str().is_some_and(|path| commands.contains(path)));
        commands.contains(text)
            || scripts.any(|script| {
                script["content"].as_str().is_some_and(|script| script.contains(text))
            })
    }

    fn list(&self, key: &str) -> impl DoubleEndedIterator<Item = &Value> {
        self.cloud_config.get(key).and_then(Value::as_array).into_iter().flatten()
    }
}

/// Renders a Jinja part. As in cloud-init, meta-data keys have underscores for their hyphens.
fn render(template: &str, meta_data: &Value) -> Result<String> {
    let keys = meta_data.as_object().into_iter().flatten();
    let keys: Map<_, _> = keys.map(|(key, value)| (key.replace('-', "_"), value.clone())).collect();
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Strict);
    jinja.set_keep_trailing_newline(true);
    let body =
        template.strip_prefix("## template: jinja\n").context("a Jinja part lacks its header")?;
    Ok(jinja.render_str(body, json!({"ds": {"meta_data": keys}}))?)
}

/// Merges `part` into `config`. It replaces keys, or if it `appends`, extends lists and keeps all
/// else.
fn merge(config: &mut Map<String, Value>, part: Map<String, Value>, appends: bool) {
    for (key, value) in part {
        match (config.get_mut(&key), value) {
            (Some(Value::Array(earlier)), Value::Array(later)) if appends => earlier.extend(later),
            (Some(Value::Object(earlier)), Value::Object(later)) if appends => {
                merge(earlier, later, true)
            }
            (Some(_), _) if appends => {}
            (_, value) => drop(config.insert(key, value)),
        }
    }
}
