//! Uploads and downloads (`PVE::API2::Storage::Status`).

use std::time::Duration;

use bytes::Bytes;
use http::Method;
use sha2::Digest;
use tokio::time::sleep;

use super::{Call, Route};
use crate::{
    error::{ApiError, Result, die},
    model::{
        image,
        storage::{Volume, format_of},
        task::Transfer,
    },
    schema::{
        self,
        Kind::{self, Bool, MaxLength, OneOf, Pattern, Required, Text},
    },
};

const CONTENT: (&str, Kind) = ("content", Required(&OneOf(&["iso", "import"])));
const FILE_NAME: (&str, Kind) = ("filename", Required(&MaxLength(255)));
const CHECKSUM: (&str, Kind) = ("checksum", Text);
const ALGORITHM: (&str, Kind) =
    ("checksum-algorithm", OneOf(&["md5", "sha224", "sha256", "sha384", "sha512"]));

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/nodes/{node}/storage/{storage}/upload", upload)
            .unproxied()
            .needs(|call| may_add_files(call).map_err(ApiError::bare))
            .takes(&[CONTENT, FILE_NAME, CHECKSUM, ALGORITHM]),
        Route::new(Method::POST, "/nodes/{node}/storage/{storage}/download-url", download)
            .needs(may_download)
            .takes(&[
                CONTENT,
                FILE_NAME,
                CHECKSUM,
                ALGORITHM,
                ("url", Required(&Pattern("https?://.*"))),
                ("verify-certificates", Bool),
            ]),
    ]
}

fn may_add_files(call: &Call) -> Result<()> {
    call.require_on_storage(call.text("storage"), &["Datastore.AllocateTemplate"])
}

/// Checks the privileges for a download. An either-or rule that fails names none.
fn may_download(call: &Call) -> Result<()> {
    may_add_files(call)?;
    let as_administrator =
        call.require("/", &["Sys.Audit"]).and(call.require("/", &["Sys.Modify"]));
    as_administrator
        .or(call.require(&format!("/nodes/{}", call.node()), &["Sys.AccessNetwork"]))
        .map_err(|_| ApiError::new(403, "Permission check failed"))
}

/// Checks what both calls have in common, and returns the file's path and volume ID.
fn destination(call: &Call, refusal: fn(&str, &str) -> String) -> Result<(String, String)> {
    for (given, needed) in [("checksum", "checksum-algorithm"), ("checksum-algorithm", "checksum")]
    {
        if call.get(given).is_some() && call.get(needed).is_none() {
            return Err(ApiError::parameter(
                needed,
                format!("missing property - '{given}' requires this property"),
            ));
        }
    }
    let (storage, content) =
        (call.state().storages.enabled(call.node(), call.text("storage"))?, call.text("content"));
    if !storage.kind.holds_files() {
        die!("can't upload to storage type '{}', not a file based storage!", storage.kind.plugin());
    }
    if !storage.allows(content) {
        return Err(refusal(&storage.name, content).into());
    }
    let name = call.text("filename").rsplit(['/', '\\']).next().unwrap_or_default();
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
    let (pattern, problem) = match content {
        "iso" => (r"(?i).+\.(iso|img)", "wrong file extension"),
        _ => (r".+\.(ova|qcow2|raw|vmdk)", "invalid filename or wrong extension"),
    };
    if !schema::matches(pattern, &name) {
        return Err(ApiError::parameter("filename", problem));
    }
    let volid = format!("{}:{content}/{name}", storage.name);
    Ok((storage.path_of(&volid), volid))
}

fn verify_checksum(call: &Call, bytes: &[u8]) -> Result<()> {
    let Some(expected) = call.get("checksum") else { return Ok(()) };
    let stood_in_for = call.simulator.stand_ins.lock().get(call.text("url")).cloned();
    let actual = match call.text("checksum-algorithm") {
        _ if let Some(checksum) = stood_in_for => checksum,
        "md5" => hex::encode(md5::Md5::digest(bytes)),
        "sha224" => hex::encode(sha2::Sha224::digest(bytes)),
        "sha256" => hex::encode(sha2::Sha256::digest(bytes)),
        "sha384" => hex::encode(sha2::Sha384::digest(bytes)),
        _ => hex::encode(sha2::Sha512::digest(bytes)),
    };
    if !actual.eq_ignore_ascii_case(expected) {
        die!("checksum mismatch: got '{actual}' != expect '{expected}'");
    }
    Ok(())
}

/// Verifies the checksum of a file, which is at `draft` until it has passed.
fn verify(call: &Call, draft: &str, volid: &str, bytes: &[u8]) -> Result<()> {
    verify_checksum(call, bytes)?;
    if call.text("content") == "import" {
        image::virtual_size(draft, format_of(volid), bytes)
            .map_err(|error| error.prefixed("failed to verify file:"))?;
    }
    Ok(())
}

/// Logs in to the other node twice, before the reply and with no time limit.
async fn prepare_other_node(call: &Call) -> Result<()> {
    let (node, storage) = (call.node(), call.text("storage"));
    sleep(call.timing().ssh).await;
    while call.state().node(node)?.hanging {
        sleep(Duration::from_secs(1)).await;
    }
    if call.state().node(node).is_ok_and(|node| node.refuses_ssh || !node.online) {
        die!(
            "can't activate storage '{storage}' on node '{node}': command '/usr/bin/ssh -o BatchMode=yes {node} -- /usr/sbin/pvesm status --storage {storage}' failed: exit code 255"
        );
    }
    Ok(())
}

/// Uploads a file, in a task on the node that took the connection. It writes to the final name,
/// over any file that is there, so the file is listed before it is whole.
async fn upload(call: Call) -> Result {
    let (_, volid) = destination(&call, |storage, content| {
        format!("storage '{storage}' does not support '{content}' content")
    })?;
    let Some(bytes) = call.file.clone() else { die!("missing temporary file name") };
    let front_node = call.simulator.front_node.clone();
    if call.node() != front_node {
        prepare_other_node(&call).await?;
    }
    Ok(call.fork_on(front_node, "imgcopy", "", |call| async move {
        verify(&call, "/var/tmp/pveupload", &volid, &bytes)?;
        call.state().storages.put(call.node(), &volid, Volume::File(Bytes::new()));
        call.suffer().await?;
        sleep(call.timing().upload).await;
        call.state().storages.put(call.node(), &volid, Volume::File(bytes));
        Ok(0)
    }))
}

/// Downloads a file with no lock, so parallel ones all run (`PVE::Tools::download_file_from_url`).
async fn download(call: Call) -> Result {
    let (path, volid) = destination(&call, |storage, content| {
        format!("storage '{storage}' is not configured for content-type '{content}'")
    })?;
    let name = path.rsplit('/').next().unwrap_or_default().to_owned();
    Ok(call.fork("download", name, |call| async move {
        if let Some(existing) = call.simulator.file(call.node(), &volid) {
            if call.get("checksum").is_none() {
                die!("refusing to override existing file '{path}'");
            }
            let verified = verify_checksum(&call, &existing);
            return verified
                .map(|()| 0)
                .map_err(|error| format!("{}, aborting", error.message).into());
        }
        let url = call.text("url");
        call.print(format!("downloading {url} to {path}"));
        call.suffer().await?;
        let mut found = call.simulator.web.lock().get(url).cloned();
        if found.is_none() {
            found = call.simulator.backend.download(url).await;
        }
        let Some(bytes) = found else {
            let time = jiff::Timestamp::from_second(call.simulator.now()).unwrap_or_default();
            call.print("HTTP request sent, awaiting response... 404 File not found");
            call.print(format!("{} ERROR 404: File not found.", time.strftime("%F %T")));
            die!("download failed: exit code 8");
        };
        call.print("HTTP request sent, awaiting response... 200 OK");
        call.transfer(Transfer::Download, call.timing().download).await;
        let draft = format!("{path}.tmp_dwnl.{}", call.task.unwrap_or_default());
        verify(&call, &draft, &volid, &bytes)?;
        call.state().storages.put(call.node(), &volid, Volume::File(bytes));
        call.print(format!("download of '{url}' to '{path}' finished"));
        Ok(0)
    }))
}
