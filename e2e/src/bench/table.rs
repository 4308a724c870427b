//! Prints each figure as soon as it is known, as a row of Markdown.

use std::fmt::Display;

pub struct Table;

impl Table {
    pub fn start() -> Self {
        println!("| Case | Measured | Target | Met |\n|---|---|---|---|");
        Self
    }

    pub fn row(&self, case: &str, measured: impl Display, target: &str, is_met: bool) {
        println!("| {case} | {measured} | {target} | {} |", if is_met { "yes" } else { "**no**" });
    }

    /// Prints a row that has no target.
    pub fn detail(&self, case: &str, measured: impl Display) {
        println!("| {case} | {measured} | | |");
    }

    pub fn at_most(&self, case: &str, measured: f64, limit: f64, unit: &str) {
        let [measured_text, target] =
            [(measured * 100.0).round() / 100.0, limit].map(|it| format!("{it}{unit}"));
        self.row(case, measured_text, &target, measured <= limit);
    }

    /// Prints a row that compares two times in seconds, of which the second is that of `what`.
    pub fn ratio(&self, case: &str, [own, other]: [f64; 2], what: &str, limit: f64) {
        let measured = format!("{own:.2} s, {:.2}× {what} {other:.2} s", own / other);
        self.row(case, measured, &format!("{limit}×"), own / other <= limit);
    }
}
