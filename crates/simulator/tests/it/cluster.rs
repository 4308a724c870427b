//! A simulated cluster, and calls to it.

use std::{ops::Deref, sync::Arc, time::Duration};

use bytes::Bytes;
use capve_simulator::{Grant, Profile, Release, SilentGuests, Simulator, VmSummary};
use serde_json::{Value, json};

pub const MIGRATE: &str = "POST /nodes/pve1/qemu/100/migrate";
pub const PRECONDITIONS: &str = "GET /nodes/pve1/qemu/100/migrate";

pub struct Cluster {
    simulator: Simulator,
    headers: Vec<(&'static str, String)>,
}

/// A task that has ended.
pub struct Ended {
    pub status: String,
    pub log: String,
}

impl Deref for Cluster {
    type Target = Simulator;

    fn deref(&self) -> &Simulator {
        &self.simulator
    }
}

/// The parameters of a live migration with local disks.
pub fn live(target: &str) -> Value {
    json!({"target": target, "online": 1, "with-local-disks": 1})
}

pub async fn wait(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

impl Ended {
    #[track_caller]
    pub fn assert(&self, status: &str, in_log: &str) {
        assert_eq!(self.status, status, "{}", self.log);
        assert!(self.log.contains(in_log), "no {in_log:?} in {}", self.log);
    }
}

impl Cluster {
    /// Three nodes with local and shared storages, called as root through `pve3`.
    pub async fn new(release: Release) -> Self {
        let profile = Profile::cluster(release, 3).with_shared_storages();
        let simulator = Simulator::new(profile, Arc::new(SilentGuests)).unwrap().through("pve3");
        let mut cluster = Self { simulator, headers: Vec::new() };
        let login = json!({"username": "root@pam", "password": cluster.root_password()});
        let login = cluster.call("POST /access/ticket", login).await.unwrap();
        let text = |key: &str| login[key].as_str().unwrap().to_owned();
        cluster.headers = vec![
            ("cookie", format!("PVEAuthCookie={}", text("ticket"))),
            ("csrfpreventiontoken", text("CSRFPreventionToken")),
        ];
        cluster
    }

    /// A cluster of 9, where VM 100 runs on `pve1` with `config`.
    pub async fn with_vm(config: Value) -> Self {
        let cluster = Self::new(Release::V9).await;
        cluster.run_vm("pve1", 100, config).await;
        cluster
    }

    /// The same cluster, called with a token that has only `privileges`.
    pub fn with_privileges(&self, privileges: &[&str]) -> Self {
        let privileges = privileges.iter().map(|name| name.to_string()).collect();
        self.grant("a@pve", vec![Grant { path: "/".into(), privileges, propagate: true }]).unwrap();
        let token = format!("PVEAPIToken=a@pve!t={}", self.add_token("a@pve!t"));
        Self { simulator: self.simulator.clone(), headers: vec![("authorization", token)] }
    }

    /// The reply's data, or its status and body.
    pub async fn call(&self, call: &str, parameters: Value) -> Result<Value, String> {
        let (method, path) = call.split_once(' ').unwrap();
        let mut request = http::Request::builder()
            .method(method)
            .uri(format!("/api2/json{path}"))
            .header("content-type", "application/json");
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let body = if parameters.is_null() { Bytes::new() } else { parameters.to_string().into() };
        let response = self.handle(request.body(body).unwrap()).await.unwrap();
        let mut body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        match response.status().as_u16() {
            200 => Ok(body["data"].take()),
            status => Err(format!("{status} {body}")),
        }
    }

    pub async fn get(&self, call: &str) -> Value {
        self.call(call, Value::Null).await.unwrap()
    }

    /// Makes a call that must be refused in its reply, with `text`.
    pub async fn assert_refused(&self, call: &str, parameters: Value, text: &str) {
        let refusal = self.call(call, parameters).await.unwrap_err();
        assert!(refusal.contains(text), "no {text:?} in {refusal}");
    }

    /// Makes a call that must succeed, as must its task if it has one.
    pub async fn ok(&self, call: &str, parameters: Value) {
        let data = self.call(call, parameters).await.unwrap();
        if data.is_string() {
            self.end_of(&data).await.assert("OK", "");
        }
    }

    pub async fn task(&self, call: &str, parameters: Value) -> Ended {
        self.end_of(&self.call(call, parameters).await.unwrap()).await
    }

    pub async fn end_of(&self, upid: &Value) -> Ended {
        let upid = upid.as_str().unwrap();
        let status = self.until_ended(upid).await.unwrap();
        let node = upid.split(':').nth(1).unwrap();
        let lines = self.get(&format!("GET /nodes/{node}/tasks/{upid}/log?limit=1000")).await;
        let lines = lines.as_array().unwrap().iter().map(|line| line["t"].as_str().unwrap());
        Ended { status, log: Vec::from_iter(lines).join("\n") }
    }

    pub async fn run_vm(&self, node: &str, vmid: u32, mut config: Value) {
        config["vmid"] = json!(vmid);
        self.ok(&format!("POST /nodes/{node}/qemu"), config).await;
        self.ok(&format!("POST /nodes/{node}/qemu/{vmid}/status/start"), Value::Null).await;
    }

    pub fn vm(&self, vmid: u32) -> VmSummary {
        self.vms().into_iter().find(|vm| vm.vmid == vmid).unwrap()
    }

    /// The VM's entry in `/cluster/resources`.
    pub async fn listed(&self, vmid: u32) -> Value {
        let all = self.get("GET /cluster/resources?type=vm").await;
        all.as_array().unwrap().iter().find(|vm| vm["vmid"] == vmid).unwrap().clone()
    }

    pub fn disks_on(&self, node: &str) -> Vec<String> {
        let disks = self.disks().into_iter().filter(|disk| disk.node.as_deref() == Some(node));
        disks.map(|disk| disk.volid).collect()
    }

    /// Asserts that VM 100 runs on `node`, unlocked.
    #[track_caller]
    pub fn assert_runs_on(&self, node: &str) {
        let vm = self.vm(100);
        assert_eq!((&*vm.node, vm.running, vm.config.get("lock")), (node, true, None));
    }
}
