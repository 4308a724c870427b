//! Speaks QEMU's line-by-line JSON, to its monitor and to the guest agent.

use std::{io, path::Path};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

/// A byte that cannot occur in JSON. It resets the agent's parser, and starts its answer to a sync.
const SENTINEL: u8 = 0xff;

/// Abstract socket names, which stay inside the network namespace and have no path to be too long.
pub struct Names {
    pub monitor: String,
    pub agent: String,
}

pub fn names(run: &Path) -> Names {
    let run = run.file_name().unwrap_or_default().display();
    Names { monitor: format!("qmp-{run}"), agent: format!("qga-{run}") }
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub async fn to_monitor(name: &str) -> io::Result<Self> {
        let mut connection = Self::open(name).await?;
        connection.execute("qmp_capabilities", json!({})).await?.map_err(io::Error::other)?;
        Ok(connection)
    }

    /// Connects to the agent once one runs, and skips its answers to callers that gave up.
    pub async fn to_agent(name: &str) -> io::Result<Self> {
        let (mut connection, id) = (Self::open(name).await?, uuid::Uuid::new_v4().as_fields().0);
        connection.0.write_all(&[SENTINEL]).await?;
        connection.send("guest-sync-delimited", json!({"id": id})).await?;
        while connection.receive().await?["return"] != id {}
        Ok(connection)
    }

    /// Runs a command. The inner error is QEMU's or the agent's own.
    pub async fn execute(
        &mut self,
        command: &str,
        arguments: Value,
    ) -> io::Result<Result<Value, String>> {
        self.send(command, arguments).await?;
        loop {
            let mut message = self.receive().await?;
            if let Some(value) = message.get_mut("return") {
                return Ok(Ok(value.take()));
            }
            if let Some(description) = message["error"]["desc"].as_str() {
                return Ok(Err(description.to_owned()));
            }
        }
    }

    async fn open(name: &str) -> io::Result<Self> {
        Ok(Self(BufReader::new(UnixStream::connect(format!("\0{name}")).await?)))
    }

    async fn send(&mut self, command: &str, arguments: Value) -> io::Result<()> {
        self.0
            .write_all(
                format!("{}\n", json!({"execute": command, "arguments": arguments})).as_bytes(),
            )
            .await
    }

    /// Reads one message. A line that is not JSON reads as null.
    async fn receive(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        if self.0.read_until(b'\n', &mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let message = line.rsplit(|byte| *byte == SENTINEL).next().unwrap_or_default();
        Ok(serde_json::from_slice(message).unwrap_or_default())
    }
}
