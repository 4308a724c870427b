//! Keeps a lab running in the background, with its state in `.lab`.

use std::{
    env,
    fs::{self, File},
    io::Write,
    ops::Deref,
    os::unix::{fs::DirBuilderExt, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use capve_e2e::{Guests, Lab, Management, Settings, Shell, eventually};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

const FOLDER: &str = ".lab";
/// The lab's PID file. It is locked while the lab lives, so a stale PID is never signalled.
const PID_FILE: &str = ".lab/pid";
/// The file with the lab's `Shell`. It is written last, so it shows that the lab is ready.
const SHELL_FILE: &str = ".lab/shell.json";
const ENV_FILE: &str = ".lab/env";
const LOG: &str = ".lab/logs/lab.log";

fn running() -> Option<Pid> {
    File::open(PID_FILE).ok().filter(|file| file.try_lock_shared().is_err())?;
    Pid::from_raw(fs::read_to_string(PID_FILE).ok()?.parse().ok()?)
}

pub fn read_shell() -> Result<Shell> {
    Ok(serde_json::from_slice(&fs::read(SHELL_FILE)?)?)
}

/// Starts the lab unless it is up. With no `guests`, it has no simulator, and goes on from its last run.
pub async fn up(guests: Option<Guests>) -> Result<Shell> {
    ensure!(Path::new("metadata.yaml").exists(), "run this in the root of CAPVE's checkout");
    if running().is_some() {
        let shell = eventually("the lab that is starting", 300, async || read_shell()).await?;
        ensure!(shell.guests == guests, "another kind of lab is up; run `make lab-down` first");
        return Ok(shell);
    }
    let has_state = Management::has_state(Path::new(FOLDER));
    ensure!(
        !has_state || guests.is_none(),
        "{FOLDER} is the management cluster of a real Proxmox; start it with `make lab PROXMOX=real`, or delete the folder once its clusters are moved or deleted"
    );
    crate::prepare(guests.unwrap_or_default())?;
    let simulator = if guests.is_some() { ", with a simulated Proxmox VE" } else { "" };
    eprintln!("Starting etcd, Kubernetes, Cluster API and CAPVE{simulator}...");
    if has_state {
        for stale in [PID_FILE, SHELL_FILE] {
            let _ = fs::remove_file(stale);
        }
    } else if Path::new(FOLDER).exists() {
        fs::remove_dir_all(FOLDER)?;
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(".lab/logs")?;
    let log = File::create(LOG)?;
    let mut command = Command::new(env::current_exe()?);
    match guests {
        Some(Guests::Modelled) => {}
        Some(Guests::Real) => {
            command = Command::new("unshare");
            command.arg("--net").arg(env::current_exe()?).arg("--guests=real");
        }
        None => drop(command.arg("--proxmox=real")),
    }
    command
        .arg("serve")
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(log.try_clone()?)
        .stderr(log);
    // If we end before the lab is ready, however we end, its standard input closes and it gives up.
    let mut server = command.spawn()?;
    loop {
        if server.try_wait()?.is_some() {
            bail!(
                "the lab did not start, and has left its logs in {FOLDER}/logs:\n{}",
                fs::read_to_string(LOG)?
            );
        }
        if let Ok(shell) = read_shell() {
            return Ok(shell);
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

pub fn settings(folder: &str, guests: Option<Guests>) -> Result<Settings> {
    Ok(Settings {
        guests,
        checkout: env::current_dir()?,
        components: None,
        folder: std::path::absolute(folder)?,
        binaries: env::current_exe()?.parent().context("the program is in no folder")?.to_owned(),
    })
}

pub async fn serve(guests: Option<Guests>) -> Result<()> {
    let mut pid_file = File::options().create(true).append(true).open(PID_FILE)?;
    pid_file.lock()?;
    write!(pid_file, "{}", std::process::id())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (abandon, abandoned) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| abandon.send(std::io::read_to_string(std::io::stdin())));

    let settings = settings(FOLDER, guests)?;
    let start = async {
        let lab: Box<dyn Deref<Target = Management>> = match guests {
            Some(_) => Box::new(Lab::start(&settings).await?),
            None => Box::new(Box::new(Management::start(&settings).await?)),
        };
        anyhow::Ok((lab.start_manager("capve", &[]).await?, lab))
    };
    let (mut manager, lab) = tokio::select! {
        started = start => started?,
        _ = abandoned => bail!("interrupted"),
        _ = terminate.recv() => bail!("interrupted"),
    };
    fs::write(ENV_FILE, lab.shell.script())?;
    fs::write(SHELL_FILE, serde_json::to_vec(&lab.shell)?)?;
    while tokio::time::timeout(Duration::from_secs(2), terminate.recv()).await.is_err() {
        // As its Deployment would. It exits when it loses its lease, as after this machine has slept.
        if manager.exit_status().is_some() {
            match lab.start_manager("capve", &[]).await {
                Ok(restarted) => manager = restarted,
                Err(error) => eprintln!("cannot restart the manager: {error:#}"),
            }
        }
    }
    Ok(fs::remove_file(ENV_FILE)?)
}

pub async fn down() -> Result<()> {
    let Some(pid) = running() else {
        println!("The lab is not running.");
        return Ok(());
    };
    kill_process(pid, Signal::TERM)?;
    eventually("the lab to stop", 30, async || {
        running().is_none().then_some(()).context("it still runs")
    })
    .await?;
    match Management::has_state(Path::new(FOLDER)) {
        true => println!(
            "The lab is down. {FOLDER} keeps its objects and credentials; `make lab PROXMOX=real` goes on from there."
        ),
        false => {
            println!("The lab is down. Its logs stay in {FOLDER}/logs until it is started again.")
        }
    }
    Ok(())
}
