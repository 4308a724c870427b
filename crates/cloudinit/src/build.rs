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

/// The `sh` of a system with no bash is BusyBox's, which has `pipefail` too.
const STRICT_SHELL: &str = "$(command -v bash || echo sh) -e -o pipefail";
const QUOTED_LINES: usize = 6;
const QUOTED_LINE_LENGTH: usize = 200;

/// The builder's `cloudInit.user`, which is merged in before the preparation. `commands` are the
/// entries of that preparation's `runcmd`.
///
/// cloud-init joins all entries into one script, which goes on after a failure. So the script runs
/// itself in a strict shell, takes the commands from here, and ends before cloud-init's copy of them.
pub fn user_config(kubernetes_version: Option<&str>, commands: &[String]) -> Value {
    let wait = format!("until [ -e {} ]; do sleep 1; done", crate::RESULT_FILE);
    let version = quoted(kubernetes_version.unwrap_or_default());
    let mut script = vec![format!(
        "[ -n \"$CAPVE_BUILD\" ] || {{ CAPVE_BUILD=1 KUBERNETES_VERSION={version} {STRICT_SHELL} \"$0\" && touch /var/lib/capve/commands-succeeded; exit; }}"
    )];
    // Without `eval`, the shell would pass over a failure of `a` in `a && b`.
    script.extend(commands.iter().map(|command| format!("eval {}", quoted(command))));
    script.push("exit 0".to_owned());
    json!({
        // At every boot, as an upgrade of the packages may reboot the guest.
        "bootcmd": [format!("setsid sh -c '{wait}; sleep 2; exec sh {FINISH_SCRIPT}' >/run/capve-finish.log 2>&1 &")],
        "writeFiles": [{"path": FINISH_SCRIPT, "content": include_str!("finish-build.sh")}],
        "runCmd": script,
    })
}

/// `text` as one word of a shell's.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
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

    /// What the script reports of a guest with these files, before it would wipe anything.
    fn verdict(result: &str, log: &str, have_commands_succeeded: bool) -> String {
        let folder = std::env::temp_dir().join(format!("capve-verdict-{}", std::process::id()));
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("result.json"), result).unwrap();
        std::fs::write(folder.join("cloud-init.log"), log).unwrap();
        if have_commands_succeeded {
            std::fs::write(folder.join("commands-succeeded"), "").unwrap();
        }
        let (_, checks) = include_str!("finish-build.sh").split_once("clean-up' EXIT").unwrap();
        let (checks, _) = checks.split_once("# Neither of these").unwrap();
        let checks = checks.replace("/var/log/", "").replace("/var/lib/capve/", "");
        let script =
            format!("result=result.json; report() {{ printf %s \"$1\"; exit; }}; {checks}");
        let output =
            Command::new("sh").args(["-euc", &script]).current_dir(&folder).output().unwrap();
        std::fs::remove_dir_all(folder).unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn a_build_passes_only_if_nothing_has_failed_in_any_boot() {
        let clean = "{\"v1\": {\n \"errors\": []\n}}";
        let failed = r#"{"v1": {"errors": ["('scripts-user', RuntimeError('x'))"]}}"#;
        let before_reboot = "2026-01-01 - util.py[WARNING]: Package upgrade failed";
        assert_eq!(verdict(clean, "util.py[DEBUG]: Failed to install", true), "");
        assert_eq!(verdict(failed, "", true), "capve-failed-scripts-user");
        assert_eq!(verdict(clean, before_reboot, true), "capve-failed-first-boot");
        assert_eq!(verdict(clean, "", false), "capve-failed-runcmd");
    }

    #[test]
    fn any_failed_command_fails_the_build_and_each_is_told_the_version() {
        let script = std::env::temp_dir().join(format!("capve-runcmd-{}", std::process::id()));
        for (commands, printed, succeeds) in [
            (["A=$KUBERNETES_VERSION", "echo \"$A\""], "v1'; x\n", true),
            (["false || echo 'a'", "if false; then echo b; fi"], "a\n", true),
            (["echo a\nfalse\necho b", "echo c"], "a\n", false),
            (["false && echo a", "echo b"], "", false),
            (["false | sh", "echo b"], "", false),
        ] {
            let ours = user_config(Some("v1'; x"), &commands.map(String::from));
            let ours: Vec<String> = serde_json::from_value(ours["runCmd"].clone()).unwrap();
            let merged = format!("{}\n{}", ours.join("\n"), commands.join("\n"));
            std::fs::write(&script, merged.replace("touch", "echo >&2")).unwrap();
            let output = Command::new("sh").arg(&script).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), printed);
            let has_noted_success = output.stderr.ends_with(b"commands-succeeded\n");
            assert_eq!((output.status.success(), has_noted_success), (succeeds, succeeds));
        }
        std::fs::remove_file(script).unwrap();
    }
}
