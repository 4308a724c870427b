//! The plugin config file, in CAPPX's format.

use std::{collections::BTreeMap, str::FromStr};

use serde::Deserialize;

/// Which plugins to turn on or off, by stage and name. Those not named keep their default.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) filters: Stage,
    pub(crate) scores: Stage,
    pub(crate) vmids: Stage,
}

pub(crate) type Stage = Option<BTreeMap<String, Switch>>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Switch {
    /// Whether the plugin is on. As in CAPPX, one that is named without this is off.
    #[serde(default)]
    pub enable: bool,
    /// A plugin's settings, which are ignored. CAPPX allows the key, but no plugin of it reads it.
    #[serde(default, rename = "config")]
    _config: Option<serde::de::IgnoredAny>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{0}")]
    Syntax(String),
    #[error("{stage} has no plugin {name:?}; it has {known}")]
    UnknownPlugin { stage: &'static str, name: String, known: String },
}

impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(yaml: &str) -> Result<Self, ConfigError> {
        let config: Option<Self> =
            serde_saphyr::from_str(yaml).map_err(|error| ConfigError::Syntax(error.to_string()))?;
        Ok(config.unwrap_or_default())
    }
}
