//! Tells apart SSH public keys that were given as one text. YAML turns the line breaks of a template's
//! variable into spaces, and sshd would take each further key for a comment.

use crate::{CommonSpec, SpecError};

/// How the options of a key in `authorized_keys` begin, unless they have a quoted value.
const OPTIONS: [&str; 4] = ["no-", "restrict", "cert-authority", "verify-required"];

impl CommonSpec {
    /// This spec with one key in each entry of its lists of keys.
    pub(crate) fn with_separate_ssh_keys(&self) -> Result<Self, SpecError> {
        let mut spec = self.clone();
        spec.ssh_keys = separate("sshAuthorizedKeys", &spec.ssh_keys)?;
        if let Some(keys) = spec.user_data.as_mut().and_then(|it| it.ssh_authorized_keys.as_mut()) {
            *keys = separate("cloudInit.user.ssh_authorized_keys", keys)?;
        }
        Ok(spec)
    }
}

fn separate(field: &str, entries: &[String]) -> Result<Vec<String>, SpecError> {
    let mut keys = Vec::new();
    for entry in entries {
        if key_starts(entry).len() < 2 {
            keys.push(entry.clone());
            continue;
        }
        for line in entry.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let mut from = 0;
            for start in key_starts(line).into_iter().skip(1) {
                let key = line[from..start].trim_end();
                if ends_in_options(key) {
                    let problem = "a key with options shares a line with another; give each key its own entry";
                    return Err(SpecError::invalid(field, problem));
                }
                keys.push(key.to_owned());
                from = start;
            }
            keys.push(line[from..].to_owned());
        }
    }
    Ok(keys)
}

/// The position of each key type in `text` that is followed by a key.
fn key_starts(text: &str) -> Vec<usize> {
    let words = Vec::from_iter(text.split(char::is_whitespace));
    let mut starts = Vec::new();
    let mut rest = text;
    for (word, next) in words.iter().zip(words.iter().skip(1)) {
        let is_type = ["ssh-", "ecdsa-", "sk-"].iter().any(|prefix| word.starts_with(prefix));
        if is_type && next.starts_with("AAAA") {
            starts.push(text.len() - rest.len());
        }
        rest = rest.split_once(char::is_whitespace).map_or("", |(_, after)| after);
    }
    starts
}

/// Whether what looks like the end of a key's comment may be the next key's restrictions.
fn ends_in_options(key: &str) -> bool {
    let start = key_starts(key).first().copied().unwrap_or(0);
    let comment = &key[start..];
    let last_word = comment.rsplit(' ').next().unwrap_or_default();
    comment.contains("=\"") || OPTIONS.iter().any(|option| last_word.starts_with(option))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: [&str; 3] = [
        "ssh-ed25519 AAAAC3 me@my läptop",
        "ssh-rsa AAAAB3",
        "sk-ssh-ed25519@openssh.com AAAAGn x",
    ];

    #[test]
    fn keys_on_several_lines_or_on_one_become_several_keys() {
        for separator in [" ", "  ", "\n", "\r\n", "\n\n"] {
            assert_eq!(separate("", &[KEYS.join(separator)]).unwrap(), KEYS, "{separator:?}");
        }
    }

    #[test]
    fn no_key_loses_its_restrictions() {
        for options in [r#"from="192.0.2.1",no-pty"#, "restrict", r#"command="a b""#] {
            let restricted = format!("{options} {}", KEYS[1]);
            for keys in [[KEYS[0], &restricted], [&restricted, KEYS[0]]] {
                assert_eq!(separate("", &[keys.join("\n")]).unwrap(), keys);
            }
            assert!(separate("", &[format!("{} {restricted}", KEYS[0])]).is_err(), "{options}");
        }
    }
}
