//! Labs for tests. A lab's folder, with its logs, stays until a later run clears it away.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::{LazyLock, Once},
};

use capve_e2e::{Guests, Lab, Process, Settings};
use tokio::{
    runtime::Runtime,
    sync::{Mutex, OnceCell},
};

pub const CAPVE_LAB: &str = env!("CARGO_BIN_EXE_capve-lab");

/// Cargo runs a test in its package's folder.
pub fn checkout() -> PathBuf {
    Path::new("..").canonicalize().unwrap()
}

pub fn binaries() -> &'static Path {
    Path::new(CAPVE_LAB).parent().unwrap()
}

/// A new, empty folder for this run.
pub fn folder(name: &str) -> PathBuf {
    static CLEAR: Once = Once::new();
    let runs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("runs");
    CLEAR.call_once(|| {
        for run in fs::read_dir(&runs).into_iter().flatten().flatten() {
            if !Path::new("/proc").join(run.file_name()).exists()
                || run.file_name() == *std::process::id().to_string()
            {
                let _ = fs::remove_dir_all(run.path());
            }
        }
    });
    let folder = runs.join(std::process::id().to_string()).join(name);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// A folder in which `capve-lab` runs as in the checkout, and has its state to itself.
pub fn copy_of_checkout(name: &str) -> PathBuf {
    let copy = folder(name);
    for part in ["config", "templates", "metadata.yaml"] {
        symlink(checkout().join(part), copy.join(part)).unwrap();
    }
    copy
}

pub fn settings(name: &str, guests: Guests) -> Settings {
    Settings {
        guests: Some(guests),
        checkout: checkout(),
        components: None,
        folder: folder(name),
        binaries: binaries().to_owned(),
    }
}

pub async fn start(name: &str, guests: Guests) -> Lab {
    start_with(settings(name, guests)).await
}

pub async fn start_with(settings: Settings) -> Lab {
    println!("logs: {}/logs", settings.folder.display());
    // Starting takes both cores; several at once would starve the labs that are running.
    static STARTING: Mutex<()> = Mutex::const_new(());
    let _turn = STARTING.lock().await;
    Lab::start(&settings).await.unwrap()
}

/// The value of the watch filter of the shared lab's manager, which leaves other objects to the
/// managers that tests start themselves.
pub const SHARED_FILTER: &str = "shared";

/// Nothing would restart a shared manager that lost its lease on a machine under load.
const NO_ELECTION: &str = "--leader-elect=false";

type Shared = OnceCell<Option<(Lab, Process)>>;

/// One lab for all tests that keep to a namespace and a Proxmox of their own.
pub async fn shared() -> &'static (Lab, Process) {
    static LAB: Shared = OnceCell::const_new();
    share(
        &LAB,
        Guests::Modelled,
        &[NO_ELECTION, "--log-level=trace", "--watch-filter=shared", "--bootstrap-timeout=5s"],
    )
    .await
}

/// The one lab with real guests that this process's network namespace has room for.
pub async fn real() -> &'static Lab {
    static LAB: Shared = OnceCell::const_new();
    &share(&LAB, Guests::Real, &[NO_ELECTION, "--bootstrap-timeout=3m"]).await.0
}

async fn share(
    cell: &'static Shared,
    guests: Guests,
    flags: &'static [&str],
) -> &'static (Lab, Process) {
    // Each test's runtime ends with that test, so the lab needs its own.
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    let start = move || {
        RUNTIME.block_on(async {
            let lab = start(&format!("{guests:?}").to_lowercase(), guests).await;
            let manager = lab.start_manager("capve", flags).await;
            (lab, manager.unwrap())
        })
    };
    let shared = cell.get_or_init(|| async { tokio::task::spawn_blocking(start).await.ok() }).await;
    let shared = shared.as_ref().expect("the shared lab did not start");
    println!("logs: {}/logs", shared.0.folder.display());
    shared
}
