//! What a builder VM is given besides its preparation, and how to read what it reports.

use serde_json::{Value, json};

/// The host name by which a builder's guest says that its build has succeeded.
pub const SUCCEEDED: &str = "capve-prepared";
/// The start of the host name of one whose build has failed. The step that failed follows.
pub const FAILED: &str = "capve-failed-";
/// The file with all that cloud-init and its commands have printed.
pub const OUTPUT_FILE: &str = "/var/log/cloud-init-output.log";
/// The script that judges the build, and wipes the guest's identity.
pub const FINISH_SCRIPT: &str = "/var/lib/capve/finish-build.sh";

const QUOTED_LINES: usize = 6;
const QUOTED_LINE_LENGTH: usize = 200;

/// The builder's `cloudInit.user`, which is merged in before the preparation.
pub fn user_config(kubernetes_version: Option<&str>) -> Value {
    let wait = format!("until [ -e {} ]; do sleep 1; done", crate::RESULT_FILE);
    let version = kubernetes_version.unwrap_or_default().replace('\'', r"'\''");
    // All commands are one script, which would go on after a failure. So it runs itself with -e.
    let strictly = format!(
        "[ -n \"$CAPVE_BUILD\" ] || {{ CAPVE_BUILD=1 KUBERNETES_VERSION='{version}' sh -e \"$0\" && touch /var/lib/capve/commands-succeeded; exit; }}"
    );
    json!({
        // At every boot, as an upgrade of the packages may reboot the guest.
        "bootcmd": [format!("setsid sh -c '{wait}; sleep 2; exec sh {FINISH_SCRIPT}' >/run/capve-finish.log 2>&1 &")],
        "writeFiles": [{"path": FINISH_SCRIPT, "content": include_str!("finish-build.sh")}],
        "runCmd": [strictly],
    })
}

/// The last lines of `output` before cloud-init's first complaint, with no URL's login.
pub fn last_words(output: &str) -> String {
    let is_complaint = |line: &str| line.contains("[WARNING]") && line.contains("Failed to ");
    let lines = output.lines().take_while(|line| !is_complaint(line)).map(str::trim);
    let lines = Vec::from_iter(lines.filter(|line| !line.is_empty()));
    let last = lines[lines.len().saturating_sub(QUOTED_LINES)..].iter().map(|line| {
        let words = Vec::from_iter(line.split(' ').map(without_login)).join(" ");
        String::from_iter(words.chars().filter(|c| !c.is_control()).take(QUOTED_LINE_LENGTH))
    });
    Vec::from_iter(last).join(" | ")
}

fn without_login(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
    format!("{scheme}://{}", rest.rsplit_once('@').map_or(rest, |(_, host)| host))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_quote_ends_at_the_failure_and_has_no_password() {
        let output = "a\n\nE: cannot reach http://me:secret@proxy:3128/\n2026 - cc_scripts_user.py[WARNING]: Failed to run module scripts-user\nhost keys\n";
        assert_eq!(last_words(output), "a | E: cannot reach http://proxy:3128/");
        assert_eq!(last_words(&"é".repeat(999)).chars().count(), QUOTED_LINE_LENGTH);
    }

    #[test]
    fn any_failed_command_fails_the_build_and_each_is_told_the_version() {
        let script = std::env::temp_dir().join(format!("capve-runcmd-{}", std::process::id()));
        let ours = user_config(Some("v1'; x"))["runCmd"][0].as_str().unwrap().to_owned();
        for (commands, printed) in [
            ("echo \"$KUBERNETES_VERSION\"", "v1'; x\n/var/lib/capve/commands-succeeded\n"),
            ("echo a\nfalse\necho b", "a\n"),
        ] {
            std::fs::write(&script, format!("{}\n{commands}", ours.replace("touch", "echo")))
                .unwrap();
            let output = Command::new("sh").arg(&script).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), printed);
            assert_eq!(output.status.success(), !commands.contains("false"));
        }
        std::fs::remove_file(script).unwrap();
    }
}
