//! A simulated Proxmox, set up as the README tells its users to.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, anyhow};
use base64::prelude::*;
use bytes::Bytes;
use capve_simulator::{Backend, Grant, Profile, Release, Simulator, blank_qcow2};
use http::{Request, header::COOKIE};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub const USER: &str = "capve@pve";
pub const TOKEN_ID: &str = "capve@pve!manager";
/// Never dialled: the simulator is told what is there.
pub const IMAGE_URL: &str = "https://images.example/cloud-amd64.img";

const README: &str = include_str!("../../README.md");

#[derive(Clone)]
pub struct Proxmox {
    pub simulator: Simulator,
    pub token_secret: String,
    /// What is at `IMAGE_URL`.
    pub image: Bytes,
}

impl Proxmox {
    pub fn new(profile: Profile, guests: Arc<dyn Backend>) -> Result<Self> {
        let grants = documented_grants(profile.release)?;
        let simulator = Simulator::new(profile, guests)?;
        simulator.grant(USER, grants).map_err(|problem| anyhow!("the README's role: {problem}"))?;
        let image = blank_qcow2(3584 << 20);
        simulator.publish(IMAGE_URL, image.clone());
        Ok(Self { token_secret: simulator.add_token(TOKEN_ID), simulator, image })
    }

    /// Gives the token of a Proxmox VE 9 the optional privilege to read guests' files.
    pub fn allow_file_reads(&self) -> Result<()> {
        let mut grants = documented_grants(Release::V9)?;
        for grant in grants.iter_mut().filter(|grant| grant.path == "/vms") {
            grant.privileges.extend(["VM.GuestAgent.FileRead".to_owned()]);
        }
        self.simulator.grant(USER, grants).map_err(|problem| anyhow!(problem))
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
        let exit = crate::eventually("the administrator's task", 900, ended).await?;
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

/// Reads the `pveum` commands of the README, so that tests have exactly the documented rights.
/// The lab has no storage of CAPVE's own, and uses `local` in its place.
pub fn documented_grants(release: Release) -> Result<Vec<Grant>> {
    let mut readme = README.replace("\\\n", " ").replace("/storage/capve", "/storage/local");
    if release == Release::V8 {
        readme = readme.replace("VM.GuestAgent.Audit", "VM.Monitor");
    }
    let commands = |prefix: &'static str| {
        readme.lines().filter_map(move |line| line.strip_prefix(prefix)?.split_once(' '))
    };
    let roles: BTreeMap<_, _> = commands("pveum role add ").collect();
    let grants = commands("pveum acl modify ").map(|(path, options)| {
        let role = options.split_whitespace().skip_while(|word| *word != "--roles").nth(1);
        let privileges = role
            .and_then(|role| roles.get(role)?.split('"').nth(1))
            .context("the README grants an unknown role")?;
        Ok(Grant {
            path: path.to_owned(),
            privileges: privileges.split_whitespace().map(String::from).collect(),
            propagate: !options.contains("--propagate 0"),
        })
    });
    grants.collect()
}
