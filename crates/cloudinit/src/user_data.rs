//! The user-data document: bootstrap data, untouched, with our cloud-config around it.

use base64::prelude::*;
use mail_builder::{
    headers::{content_type::ContentType, raw::Raw},
    mime::MimePart,
};
use serde_json::{Map, Value, json};

use crate::document;

/// The merge rule of every part, which appends lists and keeps the first of each scalar. A part
/// without it would replace the lists before it.
const MERGE_TYPE: &str = "list(append)+dict(no_replace,recurse_list)+str()";
/// The MIME boundary. It cannot occur in a part, because every part is in base64.
const BOUNDARY: &str = "==capve==";
/// The file by which Cluster API's bootstrap providers tell of success, if they do.
const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";
const AGENT_INSTALLER: &str = "/var/lib/capve/install-agent.sh";

/// The top-level keys of a cloud-config document.
pub type CloudConfig = Map<String, Value>;

/// The user-data as a MIME message, of which the bootstrap data `bytes` is one part.
pub fn render(bytes: &[u8], content_type: &'static str, user_config: &CloudConfig) -> Vec<u8> {
    let first = json!({
        // Without this, a boot after the seed is gone counts as a new instance, with new host keys.
        "manual_cache_clean": true,
        "write_files": [{"path": AGENT_INSTALLER, "permissions": "0755", "content": include_str!("install-agent.sh")}],
        "runcmd": [["sh", AGENT_INSTALLER]],
    });
    // What comes last yields to any earlier part that sets the same key.
    let mut last = json!({"manage_etc_hosts": "localhost"});
    // All commands are one script that goes on after a failure, and only its last counts for cloud-init.
    if bytes.windows(SENTINEL.len()).any(|window| window == SENTINEL.as_bytes()) {
        last["runcmd"] = json!([format!("test $? = 0 && test -f {SENTINEL}")]);
    }

    let mut parts = vec![own_part(&first)];
    if !user_config.is_empty() {
        parts.push(own_part(&user_config.clone().into()));
    }
    parts.extend([part(content_type, bytes.to_vec()), own_part(&last)]);

    let mut message = b"MIME-Version: 1.0\r\n".to_vec();
    MimePart::new(ContentType::new("multipart/mixed").attribute("boundary", BOUNDARY), parts)
        .write_part(&mut message);
    message
}

fn own_part(config: &Value) -> MimePart<'static> {
    part("text/cloud-config", format!("#cloud-config\n{}", document::render(config)).into())
}

/// A MIME part in base64, which preserves every byte, line ends included.
fn part(content_type: &'static str, bytes: Vec<u8>) -> MimePart<'static> {
    let encoded = BASE64_STANDARD.encode(bytes);
    let lines: Vec<_> = encoded.as_bytes().chunks(76).collect();
    MimePart::new(
        ContentType::new(content_type).attribute("charset", "utf-8"),
        lines.join(&b"\r\n"[..]),
    )
    .transfer_encoding("base64")
    .header("Merge-Type", Raw::new(MERGE_TYPE))
}

#[cfg(test)]
mod tests {
    use mail_parser::{MessageParser, MimeHeaders};

    use super::*;

    const KUBEADM: &str =
        "## template: jinja\n#cloud-config\r\nruncmd: ['é {{ a }}']  \n--==capve==--\n";

    fn rendered(bootstrap: &[u8], user_config: Value) -> Vec<u8> {
        render(bootstrap, "text/jinja2", user_config.as_object().unwrap())
    }

    #[test]
    fn cloud_config_travels_byte_for_byte_after_the_users_own() {
        let message = rendered(KUBEADM.as_bytes(), json!({"runcmd": ["{{ mine }}"]}));
        let message = MessageParser::new().parse(&message).unwrap();
        let parts = &message.parts[1..];
        let types: Vec<_> =
            parts.iter().map(|part| part.content_type().unwrap().subtype().unwrap()).collect();
        assert_eq!(types, ["cloud-config", "cloud-config", "jinja2", "cloud-config"]);
        assert!(parts[1].text_contents().unwrap().contains("{{ mine }}"));
        assert_eq!(parts[2].contents(), KUBEADM.as_bytes());
        for part in parts {
            let merge_type =
                part.headers.iter().find(|header| header.name() == "Merge-Type").unwrap();
            assert_eq!(merge_type.value.as_text(), Some(MERGE_TYPE));
        }
    }

    #[test]
    fn the_sentinel_is_tested_only_if_the_bootstrap_data_promises_it() {
        let last_part = |bootstrap: &str| {
            let message = rendered(bootstrap.as_bytes(), json!({}));
            MessageParser::new()
                .parse(&message)
                .unwrap()
                .parts
                .last()
                .unwrap()
                .text_contents()
                .unwrap()
                .to_owned()
        };
        assert!(
            last_part(&format!("#cloud-config\nruncmd: [touch {SENTINEL}]")).contains(SENTINEL)
        );
        assert!(!last_part(KUBEADM).contains("runcmd"));
    }

    #[test]
    fn our_last_command_hides_no_failure_of_the_one_before() {
        let message = rendered(format!("#cloud-config\n# {SENTINEL}").as_bytes(), json!({}));
        let message = MessageParser::new().parse(&message).unwrap();
        let config: Value =
            serde_saphyr::from_slice(message.parts.last().unwrap().contents()).unwrap();
        for (before, sentinel, succeeds) in
            [("true", "/bin/sh", true), ("false", "/bin/sh", false), ("true", "/none", false)]
        {
            let ours = config["runcmd"][0].as_str().unwrap().replace(SENTINEL, sentinel);
            let script = format!("{before}\n{ours}");
            let status = std::process::Command::new("sh").args(["-c", &script]).status().unwrap();
            assert_eq!(status.success(), succeeds, "{script}");
        }
    }
}
