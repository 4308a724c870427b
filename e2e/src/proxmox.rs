//! A simulated Proxmox, set up by the commands that `capve role` prints.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, anyhow};
use base64::prelude::*;
use bytes::Bytes;
use capve_preflight::role::{self, Setup, SnippetStorages};
use capve_simulator::{Backend, Profile, Release, Simulator, blank_qcow2};
use http::{Request, header::COOKIE};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::pveum::paste;

pub const USER: &str = "capve@pve";
pub const TOKEN_ID: &str = "capve@pve!manager";
/// The pool whose templates a token that is kept to another may clone.
pub const TEMPLATE_POOL: &str = "templates";
/// The URL of the lab's image. It is never dialled: the simulator is told what is there.
pub const IMAGE_URL: &str = "https://images.example/cloud-amd64.img";

#[derive(Clone)]
pub struct Proxmox {
    pub simulator: Simulator,
    pub token_secret: String,
    /// The image at `IMAGE_URL`.
    pub image: Bytes,
    /// The pool that `keep_to_pool` has kept the token to.
    pub pool: Option<&'static str>,
}

impl Proxmox {
    /// A simulated Proxmox whose token has the role of `lab_setup`.
    pub fn new(profile: Profile, guests: Arc<dyn Backend>) -> Result<Self> {
        let script = lab_setup(&profile)?.to_string();
        Self::set_up(profile, guests, &script)
    }

    /// A simulated Proxmox as it is after `script` has been pasted into a node's shell.
    pub fn set_up(profile: Profile, guests: Arc<dyn Backend>, script: &str) -> Result<Self> {
        let simulator = Simulator::new(profile, guests)?;
        paste(&simulator, script)?;
        let image = blank_qcow2(3584 << 20);
        simulator.publish(IMAGE_URL, image.clone());
        Ok(Self { token_secret: simulator.add_token(TOKEN_ID), simulator, image, pool: None })
    }

    /// Lets the token see and change only the VMs in `pool`.
    pub fn keep_to_pool(&mut self, pool: &'static str) -> Result<()> {
        self.pool = Some(pool);
        self.simulator.add_pool(TEMPLATE_POOL);
        self.change_role(|_| {})
    }

    /// Gives the token the optional privilege to read guests' files.
    pub fn allow_file_reads(&self) -> Result<()> {
        self.change_role(|setup| setup.bootstrap_results = true)
    }

    pub fn allow_ha(&self) -> Result<()> {
        self.change_role(|setup| setup.high_availability = true)
    }

    /// Replaces the rights of the token with those of `lab_setup`, changed.
    pub fn change_role(&self, change: impl FnOnce(&mut Setup)) -> Result<()> {
        let mut setup = lab_setup(self.simulator.profile())?;
        if let Some(pool) = self.pool {
            setup.pool = Some(pool.parse()?);
            setup.template_pools = vec![TEMPLATE_POOL.parse()?];
        }
        change(&mut setup);
        paste(&self.simulator, &setup.to_string())
    }

    /// Makes a template on the node of that `number` as Proxmox's manual does from a cloud image: with
    /// a disk, a NIC and a cloud-init drive.
    pub async fn add_plain_template(&self, name: &str, number: usize, storage: &str) -> Result<()> {
        let (vms, vmid) = (format!("/nodes/pve{number}/qemu"), 900 + number);
        let config = json!({
            "vmid": vmid, "name": name, "memory": 2048, "net0": "virtio,bridge=vmbr0", "scsihw": "virtio-scsi-pci",
            "scsi0": format!("{storage}:4"), "ide2": format!("{storage}:cloudinit"), "boot": "order=scsi0",
            "serial0": "socket", "vga": "serial0",
        });
        self.admin(&format!("POST {vms}"), config).await?;
        self.admin(&format!("POST {vms}/{vmid}/template"), json!({})).await?;
        Ok(())
    }

    /// How many requests each route has had since the simulator's second `start`.
    pub fn requests_by_route(&self, start: f64) -> BTreeMap<String, usize> {
        let mut routes = BTreeMap::new();
        for request in self.simulator.requests().iter().filter(|it| it.second >= start) {
            let is_name = |part: &str| part.contains(|letter: char| letter.is_ascii_digit());
            let parts = request.path.split('/').map(|part| if is_name(part) { "*" } else { part });
            let route = format!("{} {}", request.method, Vec::from_iter(parts).join("/"));
            *routes.entry(route).or_default() += 1;
        }
        routes
    }

    pub fn image_checksum(&self) -> String {
        hex::encode(Sha256::digest(&self.image))
    }

    /// The cluster template's variables, for a simulator that listens at `url`.
    pub fn variables(&self, url: &str) -> BTreeMap<&'static str, String> {
        BTreeMap::from([
            ("PROXMOX_URL", url.to_owned()),
            ("PROXMOX_TOKENID", TOKEN_ID.to_owned()),
            ("PROXMOX_SECRET", self.token_secret.clone()),
            ("PROXMOX_CA_BASE64", BASE64_STANDARD.encode(self.simulator.ca_pem())),
            ("IMAGE_URL", IMAGE_URL.to_owned()),
            ("IMAGE_CHECKSUM", self.image_checksum()),
        ])
    }

    /// Calls the API as the administrator, such as `POST /nodes/pve1/qemu`, and waits for any task.
    pub async fn admin(&self, call: &str, parameters: Value) -> Result<Value> {
        let login = json!({"username": "root@pam", "password": self.simulator.root_password()});
        let login = self.call("POST /access/ticket", login, &Value::Null).await?;
        let data = self.call(call, parameters, &login).await?;
        let Some(upid) = data.as_str().filter(|text| text.starts_with("UPID:")) else {
            return Ok(data);
        };

        // The UPID of a disk's reassignment has this character.
        let upid = upid.replace('>', "%3E");
        let status = format!(
            "GET /nodes/{}/tasks/{upid}/status",
            upid.split(':').nth(1).unwrap_or_default()
        );
        let ended = || async {
            self.call(&status, Value::Null, &login)
                .await?
                .get("exitstatus")
                .cloned()
                .context("it runs")
        };
        let exit = crate::wait::soon("the administrator's task", 900, ended).await?;
        if exit == "OK" { Ok(exit) } else { Err(anyhow!("{call} ended with {exit}")) }
    }

    async fn call(&self, call: &str, parameters: Value, login: &Value) -> Result<Value> {
        let (method, path) = call.split_once(' ').context("a call is a method and a path")?;
        let request = (Request::builder().method(method).uri(format!("/api2/json{path}")))
            .header(
                COOKIE,
                format!("PVEAuthCookie={}", login["ticket"].as_str().unwrap_or_default()),
            )
            .header(
                "CSRFPreventionToken",
                login["CSRFPreventionToken"].as_str().unwrap_or_default(),
            )
            .header("Content-Type", "application/json")
            .body(if parameters.is_null() {
                Bytes::new()
            } else {
                parameters.to_string().into()
            })?;
        let response = self.simulator.handle(request).await.context("the connection was closed")?;
        let mut body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        if response.status().is_success() {
            Ok(body["data"].take())
        } else {
            Err(anyhow!("{call}: {} {body}", response.status()))
        }
    }
}

/// The setup of `capve role --file-storage local`, with each of the profile's storages for disks.
pub fn lab_setup(profile: &Profile) -> Result<Setup> {
    let disks = profile.storages.iter().filter(|storage| storage.content.contains("images"));
    Ok(Setup {
        release: if profile.release == Release::V8 { role::Release::V8 } else { role::Release::V9 },
        user: USER.parse()?,
        disk_storages: disks.map(|storage| storage.name.parse()).collect::<Result<_, _>>()?,
        file_storage: "local".parse()?,
        directory: None,
        snippet_storages: SnippetStorages::Named(Vec::new()),
        bridges: vec!["vmbr0".parse()?],
        pci_mappings: Vec::new(),
        cpu_models: Vec::new(),
        pool: None,
        template_pools: Vec::new(),
        sees_all_vms: false,
        guest_addresses: true,
        bootstrap_results: false,
        high_availability: false,
    })
}
