//! What a modelled guest does if its seed is that of a builder.

use base64::prelude::*;
use capve_cloudinit::build::{FAILED, FINISH_SCRIPT, OUTPUT_FILE, SUCCEEDED};
use serde_json::{Value, json};

use super::Seed;

/// The host name that a builder ends with, or `None` if `seed` is not a builder's. The command
/// `false` fails its build, and `sleep inf` never ends.
pub fn last_host_name(seed: &Seed) -> Option<String> {
    seed.file(FINISH_SCRIPT)?;
    let commands = seed.cloud_config["runcmd"].as_array()?;
    Some(if commands.contains(&json!("false")) {
        format!("{FAILED}scripts-user")
    } else if commands.contains(&json!("sleep inf")) {
        seed.meta_data["local-hostname"].as_str()?.to_owned()
    } else {
        SUCCEEDED.to_owned()
    })
}

/// The answer of the agent of a builder that has `host_name`.
pub fn agent(host_name: &str, command: &str, arguments: &Value) -> Result<Value, String> {
    let output = "Reading package lists...\nE: Unable to locate package nothing\n";
    match command {
        "guest-ping" | "guest-file-close" => Ok(json!({})),
        "guest-get-host-name" => Ok(json!({"host-name": host_name})),
        "guest-network-get-interfaces" => Ok(json!([])),
        "guest-file-open" if arguments["path"] == OUTPUT_FILE => Ok(json!(1000)),
        "guest-file-read" => Ok(
            json!({"count": output.len(), "buf-b64": BASE64_STANDARD.encode(output), "eof": true}),
        ),
        _ => Err(format!("{command} has failed")),
    }
}
