//! Keeps a node that hangs from holding up work that can do without it.

use std::{collections::HashMap, time::Duration};

use capve_proxmox::{Error, NodeName};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// How long a read waits for a node that may hang, and how long later ones then pass it over.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
const SKIP_TTL: Duration = Duration::from_secs(30);

/// Nodes that were slow to answer, and when.
#[derive(Default)]
pub struct UnresponsiveNodes(Mutex<HashMap<NodeName, Instant>>);

impl UnresponsiveNodes {
    /// The result of `read`, or `None` if `node` does not answer. Any other failure is an error.
    pub async fn unless_unresponsive<T>(
        &self,
        node: &NodeName,
        read: impl Future<Output = Result<T, Error>>,
    ) -> Result<Option<T>, Error> {
        let answer = async {
            match read.await {
                Err(error @ Error::NodeUnreachable(_)) => Err(error),
                answer => Ok(answer),
            }
        };
        self.ask(node, answer).await.ok().transpose()
    }

    /// The result of `read`, which goes to `node`, or why there is none.
    pub async fn ask<T>(
        &self,
        node: &NodeName,
        read: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, String> {
        if self.0.lock().get(node).is_none_or(|since| since.elapsed() > SKIP_TTL) {
            if let Ok(result) = timeout(READ_TIMEOUT, read).await {
                return result.map_err(|error| error.to_string());
            }
            self.0.lock().insert(node.clone(), Instant::now());
        }
        Err("it timed out".to_owned())
    }
}
