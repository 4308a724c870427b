//! Replays exchanges that were recorded from Proxmox's own daemons, and holds the simulator to them.

mod comparison;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use capve_simulator::{
    Backend, Grant, Guest, Launch, Profile, Release, SilentGuests, Simulator, StorageKind,
    StorageProfile, blank_qcow2,
};
use hyper::ext::ReasonPhrase;
use serde_json::{Value, json};
use tokio::time::sleep;

const TOKEN: &str = "capve@pve!manager";
const IMAGE_SIZE: u64 = 64 << 20;
/// The size of the recorded qcow2 file.
const QCOW2_FILE_SIZE: usize = 393_216;

/// The recorded guests had no agent, and ignored a request to unplug a device.
struct StubbornGuests;

struct Stubborn(Arc<dyn Guest>);

#[async_trait]
impl Backend for StubbornGuests {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        Ok(Arc::new(Stubborn(SilentGuests.start(vm).await?)))
    }
}

#[async_trait]
impl Guest for Stubborn {
    fn is_running(&self) -> bool {
        self.0.is_running()
    }

    async fn press_power_button(&self) {
        self.0.press_power_button().await;
    }

    async fn kill(&self) {
        self.0.kill().await;
    }

    fn releases_devices(&self) -> bool {
        false
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// A file like the one that the set-up describes in words.
fn file_like(description: &str) -> Bytes {
    match description.split([' ', ',']).next().unwrap() {
        "qcow2" => {
            let mut bytes = blank_qcow2(IMAGE_SIZE).to_vec();
            bytes.resize(QCOW2_FILE_SIZE, 0);
            bytes.into()
        }
        "streamOptimized" => {
            [b"KDMV", &[0; 8][..], &(IMAGE_SIZE / 512).to_le_bytes()].concat().into()
        }
        "raw" => vec![0; IMAGE_SIZE as usize].into(),
        _ => "<html>".repeat(300).into(),
    }
}

/// A simulator as a recording's first line describes its Proxmox.
fn set_up(setup: &Value) -> Simulator {
    let release = if text(&setup["version"]).starts_with('8') { Release::V8 } else { Release::V9 };
    let mut profile = Profile::cluster(release, each(&setup["nodes"]).count());
    profile.name = text(&setup["cluster"]);
    for (node, recorded) in profile.nodes.iter_mut().zip(each(&setup["nodes"])) {
        node.cores = recorded["cores"].as_u64().unwrap();
        node.memory_gib = recorded["memory_gib"].as_u64().unwrap();
        node.bridges = each(&recorded["bridges"]).map(text).collect();
    }
    profile.storages.clear();
    for recorded in each(&setup["storages"]) {
        let (name, content) = (text(&recorded["name"]), text(&recorded["content"]));
        let mut storage = StorageProfile::new(&name, StorageKind::Dir, &content, 250);
        storage.shared = recorded["shared"] == true;
        storage.path = recorded["path"].as_str().map_or(storage.path, String::from);
        profile.storages.push(storage);
    }

    let simulator = Simulator::new(profile, Arc::new(StubbornGuests)).unwrap();
    let grants = each(&setup["acls"]).map(|acl| Grant {
        path: text(&acl["path"]),
        privileges: each(&acl["privileges"]).map(text).collect(),
        propagate: acl["propagate"] == true,
    });
    simulator.grant("capve@pve", grants.collect()).unwrap();
    each(&setup["pools"]).for_each(|pool| simulator.add_pool(&text(pool)));
    for (url, file) in setup["urls"].as_object().unwrap() {
        simulator.stand_in_for(url, &text(&file["sha256"]), file_like(&text(&file["is"])));
    }
    simulator
}

/// Sends the recorded requests, with what earlier replies have put in their placeholders.
struct Player {
    simulator: Simulator,
    token_secret: String,
    /// The reply to root's login.
    login: Value,
    upid: String,
    digest: String,
}

impl Player {
    fn fill_in(&self, text: &str) -> String {
        text.replace("{upid}", &self.upid)
            .replace("{digest}", &self.digest)
            .replace("{password}", &self.simulator.root_password())
    }

    fn request(&self, exchange: &Value) -> http::Request<Bytes> {
        let parameters = exchange["params"].as_object().unwrap();
        let parameters =
            Vec::from_iter(parameters.iter().map(|(key, it)| (key, self.fill_in(&text(it)))));
        let form =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(&parameters).finish();
        let (method, mut path) =
            (text(&exchange["method"]), self.fill_in(&text(&exchange["path"])));
        let mut request = http::Request::builder().method(method.as_str());
        let mut body = Vec::new();
        if let Some(upload) = exchange.get("upload") {
            let part = "--B\r\nContent-Disposition: form-data; name=";
            for name in ["content", "checksum-algorithm", "checksum"] {
                body.extend(
                    format!("{part}\"{name}\"\r\n\r\n{}\r\n", text(&exchange["params"][name]))
                        .bytes(),
                );
            }
            body.extend(
                format!("{part}\"filename\"; filename={}\r\n\r\n", upload["filename"]).bytes(),
            );
            body.extend(vec![0; upload["bytes"].as_u64().unwrap() as usize]);
            body.extend(b"\r\n--B--\r\n");
            request = request.header("content-type", "multipart/form-data; boundary=B");
        } else if ["POST", "PUT"].contains(&method.as_str()) {
            body = form.into();
        } else {
            path = format!("{path}?{form}");
        }
        request = match text(&exchange["as"]).as_str() {
            "token" => request
                .header("authorization", format!("PVEAPIToken={TOKEN}={}", self.token_secret)),
            "wrong-token" => request.header("authorization", format!("PVEAPIToken={TOKEN}=wrong")),
            "root" => request
                .header("cookie", format!("PVEAuthCookie={}", text(&self.login["ticket"])))
                .header("csrfpreventiontoken", text(&self.login["CSRFPreventionToken"])),
            _ => request,
        };
        request.uri(format!("/api2/json{path}")).body(body.into()).unwrap()
    }

    /// The simulator's side of `exchange`, in the recording's form.
    async fn play(&mut self, exchange: &Value) -> Value {
        sleep(Duration::from_secs(exchange["after_s"].as_u64().unwrap_or(0))).await;
        let response = self.simulator.handle(self.request(exchange)).await.unwrap();
        let reason = response.extensions().get::<ReasonPhrase>();
        let reason =
            reason.map_or("OK".into(), |phrase| String::from_utf8_lossy(phrase.as_bytes()));
        let body = serde_json::from_slice(response.body()).unwrap_or(json!(""));
        let mut reply =
            json!({"status": response.status().as_u16(), "reason": reason, "body": body});

        let data = &body["data"];
        if data["ticket"].is_string() {
            self.login = data.clone();
        }
        if let Some(digest) = data["digest"].as_str().or(data[0]["digest"].as_str()) {
            self.digest = digest.to_owned();
        }
        if let Some(upid) = data.as_str().filter(|text| text.starts_with("UPID:")) {
            self.upid = upid.to_owned();
            let (fields, status) =
                (Vec::from_iter(upid.split(':')), self.simulator.until_ended(upid).await);
            reply["task"] = json!({"type": fields[5], "id": fields[6], "exitstatus": status});
        }
        reply
    }
}

async fn replay(file: &str) {
    let recording = super::read(file);
    let mut lines = recording.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let simulator = set_up(&lines.next().unwrap()["setup"]);
    let token_secret = simulator.add_token(TOKEN);
    let mut player = Player {
        simulator,
        token_secret,
        login: Value::Null,
        upid: String::new(),
        digest: String::new(),
    };
    let (mut played, mut differences) = (0, Vec::new());
    for exchange in lines {
        let found = comparison::differences(&exchange, &player.play(&exchange).await);
        differences.extend(found.into_iter().map(|it| format!("{}: {it}", exchange["step"])));
        played += 1;
    }
    assert!(played > 370, "{file} has only {played} exchanges");
    assert!(differences.is_empty(), "the simulator differs:\n{}", differences.join("\n"));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs CAPVE_TEST_DATA"]
async fn the_simulator_answers_as_proxmox_9_2_did() {
    replay("recorded/transcript-9.2.jsonl").await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs CAPVE_TEST_DATA"]
async fn the_simulator_answers_as_proxmox_8_4_did() {
    replay("recorded/transcript-8.4.jsonl").await;
}
