//! Calls about the datacenter's list of storages.

use serde::{Deserialize, de::IgnoredAny};

use crate::{
    Client, Content, Error, NodeName, Params, PropertyString, Route, StorageId, client::Call,
    lenient,
};

/// How a storage is set up.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct StorageConfig {
    #[serde(rename = "storage", default)]
    pub id: Option<StorageId>,
    #[serde(rename = "disable", default, deserialize_with = "lenient::flag")]
    pub is_disabled: bool,
    #[serde(default, deserialize_with = "lenient::flag")]
    sparse: bool,
    #[serde(rename = "type")]
    kind: String,
    /// The storage's folder, which only storages that hold files have.
    path: Option<String>,
    #[serde(default)]
    content: String,
    #[serde(default, rename = "content-dirs")]
    content_dirs: String,
    /// The nodes that have the storage. With no list, it is on every node.
    nodes: Option<String>,
}

impl StorageConfig {
    /// Where each node looks for the storage's snippets, if it allows any.
    pub fn snippet_folder(&self) -> Option<String> {
        let content = Content::Snippets.to_string();
        let path =
            self.path.as_ref().filter(|_| self.content.split(',').any(|is| is == content))?;
        let folders = PropertyString::parse(&self.content_dirs, "");
        Some(format!("{path}/{}", folders.get(&content).unwrap_or(&content)))
    }

    /// Whether it is ZFS that reserves each disk's whole size, as it does unless told otherwise.
    pub fn is_thick_zfs(&self) -> bool {
        ["zfs", "zfspool"].contains(&self.kind.as_str()) && !self.sparse
    }

    pub fn is_on(&self, node: &NodeName) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.split(',').any(|is| is == node.as_str()))
    }

    /// Whether it is as `create_snippet_storage` leaves it.
    pub fn is_only_for_snippets_at(&self, path: &str) -> bool {
        let same_path = |own: &String| std::path::Path::new(own) == std::path::Path::new(path);
        self.kind == "dir"
            && self.content == Content::Snippets.to_string()
            && self.path.as_ref().is_some_and(same_path)
    }
}

impl Client {
    /// The storages that the caller may see or use, disabled ones included.
    pub async fn storage_configs(&self) -> Result<Vec<StorageConfig>, Error> {
        self.send(Call::new(Route::Storages)).await
    }

    /// The config of the storage `id`, or `None` if there is no such storage.
    pub async fn storage_config(&self, id: &StorageId) -> Result<Option<StorageConfig>, Error> {
        match self.send(Call::new(Route::Storage).path("{storage}", id)).await {
            Err(Error::Failed { message, .. }) if message.contains("does not exist") => Ok(None),
            found => found.map(Some),
        }
    }

    /// Each node makes the directory when it first activates the storage.
    pub async fn create_snippet_storage(&self, id: &StorageId, path: &str) -> Result<(), Error> {
        let params = Params::new()
            .with("storage", id.as_str())
            .with("type", "dir")
            .with("path", path)
            .with("content", Content::Snippets.to_string());
        self.send(Call::new(Route::CreateStorage).params(&params)).await.map(|IgnoredAny| ())
    }

    /// Removes the storage and the rights on it, whatever it holds. Its files stay where they are.
    pub async fn remove_storage(&self, id: &StorageId) -> Result<(), Error> {
        self.send(Call::new(Route::RemoveStorage).path("{storage}", id)).await.map(|IgnoredAny| ())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_storage_is_on_the_nodes_that_it_lists_or_else_on_all() {
        for (nodes, expected) in [(None, true), (Some("a,pve1"), true), (Some("pve10"), false)] {
            let config: StorageConfig =
                serde_json::from_value(json!({"type": "dir", "nodes": nodes})).unwrap();
            assert_eq!(config.is_on(&"pve1".parse().unwrap()), expected);
        }
    }

    #[test]
    fn the_snippet_folder_follows_the_storages_own_settings() {
        for (content, folders, expected) in [
            ("iso,snippets", "", Some("/mnt/a/snippets")),
            ("snippets", "iso=x,snippets=cloud/init", Some("/mnt/a/cloud/init")),
            ("iso", "", None),
        ] {
            let config = json!({"type": "nfs", "path": "/mnt/a", "content": content, "content-dirs": folders});
            let config: StorageConfig = serde_json::from_value(config).unwrap();
            assert_eq!(config.snippet_folder().as_deref(), expected);
        }
    }
}
