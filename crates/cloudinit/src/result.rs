//! Reads the file in which cloud-init says how a boot went.

use serde_json::Value;

/// The file that appears when cloud-init has finished.
pub const RESULT_FILE: &str = "/run/cloud-init/result.json";
const LISTED_LIMIT: usize = 8;

/// The modules that failed, which is none after a good boot. `None` if `json` is not such a file.
///
/// Recoverable errors, such as deprecations, are no failure. The errors' texts are left out: they
/// can quote commands and files of the bootstrap data.
pub fn failed_modules(json: &str) -> Option<Vec<String>> {
    let result: Value = serde_json::from_str(json).ok()?;
    let errors = result["v1"]["errors"].as_array()?.iter().take(LISTED_LIMIT);
    Some(
        errors
            .map(|error| error.as_str().and_then(module).unwrap_or("an unnamed step").to_owned())
            .collect(),
    )
}

/// The module that `error` names. An error is the text of a Python tuple that starts with it.
fn module(error: &str) -> Option<&str> {
    let (name, _) = error.strip_prefix("('")?.split_once('\'')?;
    (name.len() <= 40 && name.chars().all(|c| c.is_ascii_lowercase() || "-_".contains(c)))
        .then_some(name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn recoverable_errors_are_no_failure() {
        let degraded = json!({"v1": {"errors": [], "recoverable_errors": {"DEPRECATED": ["a"], "ERROR": ["b"]}}});
        assert_eq!(failed_modules(&degraded.to_string()), Some(vec![]));
        assert_eq!(failed_modules(r#"{"v1": {"err"#), None);
    }

    #[test]
    fn a_failure_names_its_module_and_quotes_nothing() {
        let failed = json!({"v1": {"errors": ["('scripts-user', RuntimeError('token abc'))", "('Key: abc', 1)", "abc"]}});
        assert_eq!(
            failed_modules(&failed.to_string()).unwrap(),
            ["scripts-user", "an unnamed step", "an unnamed step"]
        );
    }
}
