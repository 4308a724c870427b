//! The lab's processes and ports. However the lab ends, its processes end with it.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

/// The ports for servers. They are below the kernel's range for outgoing connections, which could
/// take a port between our choosing it and its server's start.
const PORTS: std::ops::Range<u16> = 20_000..32_000;
/// The ports for labs that restart on the same ports. No other kind of lab takes them meanwhile.
const LASTING_PORTS: std::ops::Range<u16> = 32_000..32_700;

pub struct Processes {
    /// The process group's leader. It kills the group when its input closes, even if we are killed.
    reaper: Mutex<Child>,
    logs: PathBuf,
    port_locks: Mutex<Vec<File>>,
}

/// A running program. Dropping it kills it.
pub struct Process {
    child: Mutex<Child>,
    /// The command again, with only the variables that were set for it.
    command: Mutex<Command>,
    pub log: PathBuf,
}

impl Processes {
    pub fn new(logs: &Path) -> Result<Self> {
        fs::create_dir_all(logs)?;
        let mut reaper = Command::new("sh");
        reaper.args(["-c", "read -r _; kill -s KILL 0"]).process_group(0);
        let reaper =
            reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { reaper: reaper.into(), logs: logs.to_owned(), port_locks: Mutex::default() })
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.log"))
    }

    /// The process group that ends with the lab.
    pub fn group(&self) -> Result<i32> {
        Ok(self.reaper.lock().id().try_into()?)
    }

    /// Starts `command`, with its output added to the log `name`.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log = self.log_path(name);
        let output = File::options().create(true).append(true).open(&log)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let child = command.process_group(self.group()?).spawn();
        let child = child.with_context(|| format!("cannot start {name}"))?;
        Ok(Process { child: child.into(), command: copy_of(command).into(), log })
    }

    /// Kills `process`, and starts it again with its output added to the log `name`.
    pub fn restart(&self, name: &str, process: &Process) -> Result<()> {
        let mut child = process.child.lock();
        child.kill().and_then(|()| child.wait())?;
        let mut successor = self.spawn(name, &mut process.command.lock())?;
        std::mem::swap(&mut *child, successor.child.get_mut());
        Ok(())
    }

    /// A loopback port that no other lab takes while this one lives.
    pub fn free_port(&self) -> Result<u16> {
        self.port_among(PORTS)
    }

    pub fn lasting_port(&self) -> Result<u16> {
        self.port_among(LASTING_PORTS)
    }

    pub fn port_among(&self, ports: std::ops::Range<u16>) -> Result<u16> {
        let folder = crate::cache::root()?.join("ports");
        fs::create_dir_all(&folder)?;
        for port in ports.clone() {
            let lock = File::create(folder.join(port.to_string()))?;
            if lock.try_lock().is_ok() && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
                self.port_locks.lock().push(lock);
                return Ok(port);
            }
        }
        bail!("no port from {} to {} is free", ports.start, ports.end - 1)
    }
}

fn copy_of(command: &Command) -> Command {
    let mut copy = Command::new(command.get_program());
    copy.args(command.get_args()).env_clear();
    copy.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    if let Some(folder) = command.get_current_dir() {
        copy.current_dir(folder);
    }
    copy
}

impl Drop for Processes {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.reaper.get_mut().wait();
    }
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().ok().flatten()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.child.lock()), signal)?;
        }
        Ok(())
    }

    /// Waits for `check` to pass, and gives up at once if the program has ended.
    pub async fn ready<F: Future<Output = Result<()>>>(&self, check: impl Fn() -> F) -> Result<()> {
        let what = format!("a program to start; see {}", self.log.display());
        crate::wait::soon(&what, 120, || async {
            if self.exit_status().is_some() { Ok(()) } else { check().await }
        })
        .await?;
        match self.exit_status() {
            Some(status) => bail!("a program ended with {status}; see {}", self.log.display()),
            None => Ok(()),
        }
    }

    /// Waits for a plain HTTP `/readyz` on `port` to pass.
    pub async fn ready_on(&self, port: u16) -> Result<()> {
        self.ready(|| async {
            reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()?
                .get(format!("http://127.0.0.1:{port}/readyz"))
                .send()
                .await?
                .error_for_status()?;
            Ok(())
        })
        .await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        let _ = child.kill().and_then(|()| child.wait());
    }
}
