//! Uploads and downloads (`PVE::API2::Storage::Status`).

use bytes::Bytes;
use http::Method;
use sha2::Digest;
use tokio::time::sleep;

use super::{Call, Route};
use crate::{
    error::{ApiError, Result, die},
    model::{image, storage::Volume, task::Transfer},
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
            .needs(may_add_files)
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

/// An either-or rule that fails names no privilege.
fn may_download(call: &Call) -> Result<()> {
    may_add_files(call)?;
    let as_administrator =
        call.require("/", &["Sys.Audit"]).and(call.require("/", &["Sys.Modify"]));
    as_administrator
        .or(call.require(&format!("/nodes/{}", call.node()), &["Sys.AccessNetwork"]))
        .map_err(|_| ApiError::new(403, "Permission check failed"))
}

/// Checks what both calls have in common, and returns the file's name and volume ID.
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
        (call.state().storages.definition(call.text("storage"))?, call.text("content"));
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
    Ok((name, volid))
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

fn verify(call: &Call, name: &str, bytes: &[u8]) -> Result<()> {
    verify_checksum(call, bytes)?;
    if call.text("content") == "import" {
        image::virtual_size(name, bytes)
            .map_err(|error| error.prefixed("failed to verify file:"))?;
    }
    Ok(())
}

/// The task runs on the node that took the connection. It copies straight to the final name,
/// over any file that is there, so the file is listed before it is whole.
async fn upload(call: Call) -> Result {
    let (name, volid) = destination(&call, |storage, content| {
        format!("storage '{storage}' does not support '{content}' content")
    })?;
    let Some(bytes) = call.file.clone() else { die!("missing temporary file name") };
    let front_node = call.simulator.front_node.clone();
    Ok(call.fork_on(front_node, "imgcopy", "", |call| async move {
        verify(&call, &name, &bytes)?;
        call.state().storages.put(call.node(), &volid, Volume::File(Bytes::new()));
        call.suffer().await?;
        sleep(call.timing().small_task).await;
        call.state().storages.put(call.node(), &volid, Volume::File(bytes));
        Ok(0)
    }))
}

/// Takes no lock: parallel downloads all run (`PVE::Tools::download_file_from_url`).
async fn download(call: Call) -> Result {
    let (name, volid) = destination(&call, |storage, content| {
        format!("storage '{storage}' is not configured for content-type '{content}'")
    })?;
    Ok(call.fork("download", name.clone(), |call| async move {
        if let Some(existing) = call.simulator.file(call.node(), &volid) {
            if call.get("checksum").is_none() {
                die!("refusing to override existing file '/var/lib/vz/import/{name}'");
            }
            let verified = verify_checksum(&call, &existing);
            return verified
                .map(|()| 0)
                .map_err(|error| format!("{}, aborting", error.message).into());
        }
        call.suffer().await?;
        call.transfer(Transfer::Download, call.timing().download).await;
        let mut found = call.simulator.web.lock().get(call.text("url")).cloned();
        if found.is_none() {
            found = call.simulator.backend.download(call.text("url")).await;
        }
        let Some(bytes) = found else { die!("download failed: exit code 8") };
        verify(&call, &name, &bytes)?;
        call.state().storages.put(call.node(), &volid, Volume::File(bytes));
        Ok(0)
    }))
}
