//! Reads a task's log, for its progress and for the cause of its failure.

use serde::Deserialize;
use url::Url;

use crate::{Client, Error, Params, Route, TaskFailure, Upid, client::Call, error::one_line};

/// Words by which a line tells of a cause, in lower case.
const SIGNS: [&str; 14] = [
    "error",
    "failed",
    "unable",
    "cannot",
    "can't",
    "could not",
    "denied",
    "refused",
    "timed out",
    "does not exist",
    "no space",
    "no physical",
    "kvm:",
    "qemu-img:",
];
/// How many such lines are shown. The last are the nearest to the failure.
const SHOWN: usize = 3;

/// What a task's log last said of a download or a copy.
#[derive(Clone, Copy, Debug)]
pub struct TaskProgress {
    /// The share that is done, or `None` if the server did not tell the size.
    pub percent: Option<u8>,
    /// Counted from 1.
    pub line: u32,
}

#[derive(Deserialize)]
struct Line {
    #[serde(rename = "n")]
    number: u32,
    #[serde(rename = "t")]
    text: String,
}

/// wget and Proxmox's copies both give it as a word of its own. A URL's escapes are none.
fn percentage(line: &str) -> Option<u8> {
    let mut numbers =
        line.split([' ', '(', ')']).filter_map(|word| word.strip_suffix('%')?.parse().ok());
    numbers.find(|number: &f32| (0.0..=100.0).contains(number)).map(|number| number as u8)
}

impl TaskProgress {
    fn read(text: &str, line: u32) -> Option<Self> {
        let percent = percentage(text);
        // These are wget with no size, and a migration that copies memory.
        let has_moved = text.contains("K .....") || text.contains("migration active, transferred");
        (percent.is_some() || has_moved).then_some(Self { percent, line })
    }
}

/// `line` with no URL's login or query, which may be secret, and without the time at which wget
/// wrote it, which would make the same failure look new at each try.
fn fit_to_show(line: &str) -> String {
    let is_time =
        |word: &&str| word.contains(['-', ':']) && word.chars().all(|c| "0123456789-:".contains(c));
    let words = line.split_whitespace().skip_while(is_time).map(|word| {
        if !word.contains("://") {
            return word.to_owned();
        }
        match Url::parse(word.trim_start_matches(|c: char| !c.is_ascii_alphabetic())) {
            Ok(url) => format!("{}://{}", url.scheme(), url.host_str().unwrap_or_default()),
            Err(_) => "a URL".to_owned(),
        }
    });
    Vec::from_iter(words).join(" ")
}

/// `status`, with the lines of the log that say more than it does.
fn explain<'a>(status: &str, log: impl Iterator<Item = &'a str>) -> String {
    let mut telling = Vec::new();
    for line in log.filter(|line| !line.starts_with("TASK ")).map(fit_to_show) {
        let is_telling = SIGNS.iter().any(|sign| line.to_lowercase().contains(sign));
        if is_telling && !status.contains(&line) && !telling.contains(&line) {
            telling.push(line);
        }
    }
    match &telling[telling.len().saturating_sub(SHOWN)..] {
        [] => status.to_owned(),
        lines => format!("{status} (its log says: {})", one_line(&lines.join(" | "))),
    }
}

impl Client {
    async fn task_log(&self, upid: &Upid, after_line: u32) -> Result<Vec<Line>, Error> {
        let page = Params::new().with("start", after_line).with("limit", 5000u32);
        self.send(Call::on(Route::TaskLog, &upid.node).path("{upid}", upid).params(&page)).await
    }

    /// The progress that the task's log shows after `line`, if any.
    pub async fn task_progress(
        &self,
        upid: &Upid,
        line: u32,
    ) -> Result<Option<TaskProgress>, Error> {
        let lines = self.task_log(upid, line).await?;
        Ok(lines.iter().rev().find_map(|it| TaskProgress::read(&it.text, it.number)))
    }

    /// The exit `status` of a failed task, which is often only an exit code, with its cause.
    pub async fn explain_failure(
        &self,
        upid: &Upid,
        failure: &TaskFailure,
    ) -> Result<TaskFailure, Error> {
        let log = self.task_log(upid, 0).await?;
        Ok(TaskFailure(explain(&failure.0, log.iter().map(|line| line.text.as_str()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_is_read_from_downloads_and_copies_alone() {
        for (line, percent) in [
            (" 32768K ........ ........ ........ ........ 11% 45.2M 12s", Some(Some(11))),
            ("557056K ........ ........ ...               100% 51.0M=11s", Some(Some(100))),
            ("transferred 1.0 GiB of 3.5 GiB (28.57%)", Some(Some(28))),
            ("downloading https://a.example/a%2050%.img to /var/lib/vz", None),
            (" 32768K ........ ........ ........ ........ 45.2M", Some(None)),
        ] {
            assert_eq!(TaskProgress::read(line, 1).map(|it| it.percent), percent, "{line}");
        }
    }

    #[test]
    fn a_cause_comes_with_no_secret_and_no_time() {
        let log = [
            "Resolving a.example... 192.0.2.1",
            "cannot fetch 'https://me:secret@a.example/token/a.img?key=secret'",
            "2026-01-02 03:04:05 ERROR 404: Not Found.",
            "TASK ERROR: exit code 8",
        ];
        assert_eq!(
            explain("exit code 8", log.into_iter()),
            "exit code 8 (its log says: cannot fetch https://a.example | ERROR 404: Not Found.)"
        );
    }
}
