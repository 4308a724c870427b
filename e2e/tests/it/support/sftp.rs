//! Stands in for a node's SSH server, so that snippets can be written on a paused clock.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use capve_sftp::{Access, Address, Error, Proof, Session};
use capve_simulator::Simulator;

use super::fault_injector::FaultInjector;

struct Login {
    simulator: Simulator,
    injector: Arc<FaultInjector>,
    node: String,
}

/// The stand-in lets anyone in.
pub fn any_login() -> Access {
    Access { user: "a".into(), proof: Proof::Password("b".into()), fingerprints: Vec::new() }
}

pub fn log_in(
    simulator: Simulator,
    injector: Arc<FaultInjector>,
    address: &Address,
) -> Result<Box<dyn Session>, Error> {
    let node = simulator.node_at(address.host.parse().unwrap());
    let node = node.ok_or(Error::Unreachable("no route to host".into()))?;
    Ok(Box::new(Login { simulator, injector, node }))
}

impl Login {
    fn volume(&self, folder: &str, name: &str) -> Result<String, Error> {
        let missing = || Error::Denied { folder: folder.into(), problem: "No such file".into() };
        let storage = self.simulator.storage_at(folder).ok_or_else(missing)?;
        if self.simulator.has_remade_folder(&self.node, &storage) {
            return Err(Error::Denied {
                folder: folder.into(),
                problem: "Permission denied".into(),
            });
        }
        Ok(format!("{storage}:snippets/{name}"))
    }

    async fn change(
        &self,
        what: String,
        write: impl FnOnce(&Simulator, &str) + Send + 'static,
    ) -> Result<(), Error> {
        let (simulator, node) = (self.simulator.clone(), self.node.clone());
        let is_answered = self.injector.write_file(&what, move || write(&simulator, &node)).await;
        is_answered.then_some(()).ok_or(Error::Broken("connection closed".into()))
    }
}

#[async_trait]
impl Session for Login {
    async fn probe(&self, folder: &str) -> Result<(), Error> {
        self.volume(folder, "").map(drop)
    }

    async fn keep(&self, folder: &str) -> Result<(), Error> {
        if let Ok(file) = self.volume(folder, ".keep") {
            self.simulator.set_file(&self.node, &file, Some(Bytes::new()));
        }
        Ok(())
    }

    async fn write(&self, folder: &str, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let (file, bytes) = (self.volume(folder, name)?, Bytes::copy_from_slice(bytes));
        self.change(format!("SFTP write {file}"), move |simulator, node| {
            simulator.set_file(node, &file, Some(bytes))
        })
        .await
    }

    async fn rename(&self, folder: &str, from: &str, to: &str) -> Result<(), Error> {
        let (draft, file) = (self.volume(folder, from)?, self.volume(folder, to)?);
        self.change(format!("SFTP rename to {file}"), move |simulator, node| {
            if let Some(bytes) = simulator.file(node, &draft) {
                simulator.set_file(node, &file, Some(bytes));
                simulator.set_file(node, &draft, None);
            }
        })
        .await
    }
}
