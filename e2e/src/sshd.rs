//! A real OpenSSH server on the simulated nodes' loopback addresses, which offers only SFTP.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::process::{getegid, geteuid};
use tokio::net::TcpStream;

use crate::{Process, cache::run, processes::Processes};

/// The only account, which is this process's own under another name.
pub const USER: &str = "capve";
const NODES: u8 = 3;

/// A running OpenSSH server. Dropping it stops the server.
pub struct Sshd {
    pub port: u16,
    /// The fingerprint of the server's host key.
    pub fingerprint: String,
    pub password: String,
    folder: PathBuf,
    programs: PathBuf,
    pub process: Process,
    _processes: Processes,
}

impl Sshd {
    /// Starts the server in `folder`. `programs` is the folder of the unpacked programs.
    pub async fn start(programs: &Path, folder: &Path) -> Result<Self> {
        let processes = Processes::new(folder)?;
        let (port, password) = (processes.free_port()?, uuid::Uuid::new_v4().to_string());
        let hash =
            run(Command::new("perl").args(["-e", "print crypt($ARGV[0], '$6$lab$')", &password]))?;
        let (user, group, home) = (geteuid().as_raw(), getegid().as_raw(), folder.display());
        let listens = (1..=NODES).map(|node| format!("ListenAddress 127.0.0.{node}:{port}\n"));
        let config = format!(
            "{}HostKey {home}/host\nAuthorizedKeysFile {home}/authorized\nPidFile none\nStrictModes no\n\
             PermitRootLogin yes\nDisableForwarding yes\nSubsystem sftp internal-sftp\nForceCommand internal-sftp\n",
            listens.collect::<String>()
        );
        let accounts = format!(
            "{USER}:{hash}:{user}:{group}::{home}:/bin/sh\nsshd:*:65534:65534::/:/bin/false\n"
        );
        for (file, text) in
            [("config", config), ("passwd", accounts), ("group", format!("lab:x:{group}:\n"))]
        {
            fs::write(folder.join(file), text)?;
        }
        if user == 0 {
            // As root it does not start without this empty folder.
            fs::create_dir_all("/run/sshd")?;
        }
        keygen(programs, folder, &["-q", "-t", "ed25519", "-N", "", "-f", "host"])?;
        let listed = keygen(programs, folder, &["-lf", "host.pub"])?;
        let fingerprint = listed.split(' ').nth(1).context("no fingerprint")?.to_owned();

        let mut command = Command::new(programs.join("sshd"));
        command.args(["-D", "-e", "-f"]).arg(folder.join("config")).current_dir(folder);
        let process = processes.spawn("sshd", &mut command)?;
        for node in 1..=NODES {
            let address = (Ipv4Addr::new(127, 0, 0, node), port);
            process.ready(|| async { Ok(TcpStream::connect(address).await.map(drop)?) }).await?;
        }
        let (folder, programs) = (folder.to_owned(), programs.to_owned());
        Ok(Self { port, fingerprint, password, folder, programs, process, _processes: processes })
    }

    /// Makes a key with `ssh-keygen`'s `options`, and returns its private half. It is the only one that is let in.
    pub fn authorize(&self, options: &[&str]) -> Result<String> {
        let name = uuid::Uuid::new_v4().to_string();
        keygen(&self.programs, &self.folder, &[&["-q", "-N", "", "-f", &name], options].concat())?;
        fs::copy(self.folder.join(format!("{name}.pub")), self.folder.join("authorized"))?;
        Ok(fs::read_to_string(self.folder.join(name))?)
    }
}

fn keygen(programs: &Path, folder: &Path, arguments: &[&str]) -> Result<String> {
    run(Command::new(programs.join("ssh-keygen")).args(arguments).current_dir(folder))
}
