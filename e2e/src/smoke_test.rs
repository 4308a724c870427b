//! `make e2e-proxmox`: one cluster's whole life on a Proxmox of the user's, judged through its API alone.

use std::{collections::BTreeMap, env, fs, path::Path, time::Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use serde_json::{Value, json};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{Management, Settings, Shell, condition, eventually, shell::documents};

const PREFIX: &str = "CAPVE_E2E_";
/// The required `CAPVE_E2E_*` variables, each with the cluster template's variable that it sets.
const REQUIRED: [(&str, &str); 8] = [
    ("URL", "PROXMOX_URL"),
    ("TOKENID", "PROXMOX_TOKENID"),
    ("SECRET", "PROXMOX_SECRET"),
    ("POOL", "POOL"),
    ("VMID_RANGE", "VMID_RANGE"),
    ("IMAGE_URL", "IMAGE_URL"),
    ("IMAGE_CHECKSUM", "IMAGE_CHECKSUM"),
    ("CONTROLPLANE_HOST", "CONTROLPLANE_HOST"),
];
const OPTIONAL: [(&str, &str); 6] = [
    ("CNI_URL", "CNI_URL"),
    ("FINGERPRINT", "PROXMOX_FINGERPRINT"),
    ("BRIDGE", "PROXMOX_BRIDGE"),
    ("CONTROLPLANE_PORT", "CONTROLPLANE_PORT"),
    ("KUBERNETES_VERSION", "KUBERNETES_VERSION"),
    ("KUBERNETES_BINARIES_URL", "KUBERNETES_BINARIES_URL"),
];
/// The number of VMIDs that a run needs: for one control plane machine, two workers and their two
/// successors. A freed VMID is not reused at once.
const VMIDS_NEEDED: u32 = 5;
const STEP_SECONDS: u64 = 1800;

/// The variables for the shell. The user's own `PROXMOX_*` are never among them.
fn variables() -> Result<BTreeMap<&'static str, String>> {
    let get = |name| {
        let value = env::var(format!("{PREFIX}{name}")).ok()?.trim().to_owned();
        (!value.is_empty()).then_some(value)
    };
    let missing: Vec<_> = REQUIRED.iter().filter(|(name, _)| get(*name).is_none()).collect();
    let missing: Vec<_> = missing.iter().map(|(name, _)| format!("{PREFIX}{name}")).collect();
    ensure!(missing.is_empty(), "set {}; see docs/contributing.md", missing.join(", "));

    let given = REQUIRED
        .into_iter()
        .chain(OPTIONAL)
        .filter_map(|(ours, theirs)| Some((theirs, get(ours)?)));
    let mut variables: BTreeMap<_, _> = given.collect();
    if let Some(path) = get("CA_FILE") {
        let pem = fs::read(&path).with_context(|| format!("cannot read {PREFIX}CA_FILE {path}"))?;
        variables.insert("PROXMOX_CA_BASE64", BASE64_STANDARD.encode(pem));
    }
    let ends = variables["VMID_RANGE"].split_once('-');
    let span =
        ends.and_then(|(first, last)| last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?));
    ensure!(
        span.is_some_and(|span| span >= VMIDS_NEEDED - 1),
        "{PREFIX}VMID_RANGE must have at least {VMIDS_NEEDED} VMIDs, as 9000-9019 has"
    );
    variables.extend(
        [("CONTROL_PLANE_DISK", "16G"), ("WORKER_DISK", "16G"), ("WORKER_MEMORY", "2048")]
            .map(|(name, value)| (name, value.to_owned())),
    );
    Ok(variables)
}

/// Runs the test, and deletes its cluster however it ends. Failing that, the next run does so
/// first.
pub async fn run(settings: &Settings) -> Result<()> {
    let (variables, folder) = (variables()?, &settings.folder);
    fs::create_dir_all(folder)?;
    let lock = fs::File::open(folder)?;
    lock.try_lock().ok().context("another `make e2e-proxmox` runs in this checkout")?;
    if !Management::has_state(folder) {
        clear(folder, "")?;
    }
    let mut signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    let management = Management::start(settings).await?;
    let manager = management.start_manager("capve", &["--leader-elect=false"]).await?;
    let smoke_test = SmokeTest {
        shell: management.shell.clone().with(variables),
        name: format!("capve-e2e-{}", &uuid::Uuid::new_v4().simple().to_string()[..6]),
        started: Instant::now(),
    };
    let unfinished = || {
        format!(
            "VMs may be left; keep {}, whose clusters the next run deletes first",
            folder.display()
        )
    };

    unless_signalled(&mut signals, smoke_test.delete_clusters()).await.with_context(unfinished)?;
    let result = unless_signalled(&mut signals, smoke_test.create_scale_and_roll()).await;
    if let Err(error) = &result {
        smoke_test.say(&format!("failed: {error:#}"));
    }
    let machines = unless_signalled(&mut signals, smoke_test.delete_clusters())
        .await
        .with_context(unfinished)?;
    let left = smoke_test.made(&machines).await;
    drop((manager, management));
    clear(folder, "logs")?;
    result.with_context(|| format!("the logs are in {}/logs", folder.display()))?;
    let (left, unread) = left?;
    ensure!(left.is_empty(), "Proxmox still has these; remove them by hand: {left:?}");
    match unread.is_empty() {
        true => smoke_test.say("passed, and left no VM or seed"),
        false => smoke_test.say(&format!(
            "passed; nothing is left where Proxmox could be read, but {}",
            unread.join("; ")
        )),
    }
    Ok(())
}

async fn unless_signalled<T>(
    [interrupt, terminate]: &mut [Signal; 2],
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        result = work => result,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("interrupted"),
    }
}

/// Empties `folder`, but for the entry `keep`.
fn clear(folder: &Path, keep: &str) -> Result<()> {
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.file_name() != keep) {
        fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()))?;
    }
    Ok(())
}

struct SmokeTest {
    shell: Shell,
    name: String,
    started: Instant,
}

impl SmokeTest {
    fn say(&self, news: &str) {
        println!("{:>5} s  {news}", self.started.elapsed().as_secs());
    }

    /// The flavour `dhcp`, kept to the pool and the range.
    async fn manifest(&self) -> Result<String> {
        let generate = format!(
            "clusterctl generate cluster {} --flavor dhcp --worker-machine-count 1",
            self.name
        );
        let mut objects: Vec<Value> =
            serde_saphyr::from_multiple(&self.shell.run(&generate).await?)?;
        for object in &mut objects {
            let kind = object["kind"].take();
            let spec = &mut object["spec"];
            match kind.as_str().unwrap_or_default() {
                "ProxmoxCluster" => spec["pool"] = json!(self.shell.variables["POOL"]),
                "ProxmoxMachineTemplate" => {
                    spec["template"]["metadata"]["annotations"]["vmid.qemu-scheduler/range"] =
                        json!(self.shell.variables["VMID_RANGE"]);
                    // A base template would be outside the range, and outlive the cluster.
                    if let Value::Object(image) = &mut spec["template"]["spec"]["image"] {
                        image.insert("cloneMode".to_owned(), json!("Full"));
                        image.remove("preparation");
                    }
                }
                _ => {}
            }
            object["kind"] = kind;
            object
                .as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|_, field| !field.is_null()));
        }
        Ok(documents(&objects))
    }

    async fn create_scale_and_roll(&self) -> Result<()> {
        let (shell, manifest, workers) =
            (&self.shell, self.manifest().await?, format!("{}-md-0", self.name));
        print!("{}", shell.pipe("capve check -f -", &manifest).await?);
        self.say(&format!("creating {}", self.name));
        shell.pipe("kubectl apply -f -", &manifest).await?;
        self.until_settled(2, &[]).await?;

        self.say("scaling to two workers");
        shell.run(&format!("kubectl scale machinedeployment {workers} --replicas 2")).await?;
        self.until_settled(3, &[]).await?;

        self.say("rolling the workers");
        let old = shell.list("proxmoxmachines -l cluster.x-k8s.io/deployment-name").await?;
        let rollout =
            json!({"spec": {"template": {"spec": {"infrastructureRef": {"name": "next"}}}}});
        let mut template = shell.get(&format!("proxmoxmachinetemplate {workers}")).await?;
        template["metadata"] = json!({"name": "next"});
        shell.apply(&[template]).await?;
        shell
            .run(&format!("kubectl patch machinedeployment {workers} --type merge -p {rollout}"))
            .await?;
        self.until_settled(3, &old).await
    }

    /// The VMs and seeds in Proxmox that have the provider ID of one of `machines`, or an owner of
    /// this run; and the places that could not be read.
    async fn made(&self, machines: &[Value]) -> Result<(Vec<Value>, Vec<String>)> {
        let listing = self.shell.output("capve vms -o json", "").await?;
        let mut resources: Value = serde_json::from_slice(&listing.stdout)
            .map_err(|_| anyhow!("{}", String::from_utf8_lossy(&listing.stderr)))?;
        let mut items: Vec<Value> = serde_json::from_value(resources["items"].take())?;
        items.retain(|item| {
            let provider_id = format!("proxmox://{}", item["uuid"].as_str().unwrap_or_default());
            item["owner"].to_string().contains(&self.name)
                || machines.iter().any(|machine| machine["spec"]["providerID"] == provider_id)
        });
        Ok((items, serde_json::from_value(resources["unread"].take())?))
    }

    /// Waits for `count` Ready Machines, with a VM each and no seed, and for the `old` ones to be gone.
    async fn until_settled(&self, count: usize, old: &[Value]) -> Result<()> {
        let attempt = || async {
            let ours = self.shell.list("proxmoxmachines").await?;
            let mut bootstraps = ours.iter().map(|machine| condition(machine, "Bootstrapped"));
            if let Some(failed) = bootstraps.find(|found| found["reason"] == "BootstrapFailed") {
                return Ok(Err(anyhow!("{}", failed["message"])));
            }
            let machines = self.shell.list("machines").await?;
            let is_up = |machine: &Value| condition(machine, "NodeReady")["status"] == "True";
            let is_old = |machine: &Value| {
                old.iter().any(|gone| gone["metadata"]["uid"] == machine["metadata"]["uid"])
            };
            ensure!(
                machines.len() == count && machines.iter().all(is_up) && !ours.iter().any(is_old),
                "{}",
                self.shell.run("kubectl get machines,proxmoxmachines").await?
            );
            let (made, _) = self.made(&[&ours, old].concat()).await?;
            ensure!(
                made.len() == count && made.iter().all(|item| item["kind"] == "vm"),
                "Proxmox has {made:?}"
            );
            Ok(Ok(()))
        };
        eventually(&format!("{count} machines"), STEP_SECONDS, attempt).await?
    }

    /// Deletes every cluster, and returns the ProxmoxMachines that existed before.
    async fn delete_clusters(&self) -> Result<Vec<Value>> {
        let machines = self.shell.list("proxmoxmachines").await?;
        if !self.shell.list("clusters").await?.is_empty() {
            self.say("deleting the cluster");
            self.shell
                .run(&format!("kubectl delete clusters --all --timeout {STEP_SECONDS}s"))
                .await?;
        }
        Ok(machines)
    }
}
