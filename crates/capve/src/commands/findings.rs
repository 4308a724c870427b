//! What a conversion or a migration has to tell its user.

use std::fmt::Display;

use serde::Serialize;
use serde_json::Value;

use super::manifest::objects::{kind, name};

/// How many objects a line names.
const NAMED_OBJECTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something that must be put right first.
    Obstacle,
    /// Something that changes, or is left out, and harms no machine.
    Note,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// The namespace and name of the Cluster that it concerns, if there is one.
    #[serde(skip)]
    pub cluster: Option<(String, String)>,
    /// The kind and name of the object that it concerns, or nothing.
    pub object: String,
    pub text: String,
}

impl Finding {
    pub fn new(severity: Severity, text: impl Display) -> Self {
        Self { severity, cluster: None, object: String::new(), text: text.to_string() }
    }

    pub fn note(text: impl Display) -> Self {
        Self::new(Severity::Note, text)
    }

    pub fn obstacle(text: impl Display) -> Self {
        Self::new(Severity::Obstacle, text)
    }

    pub fn about(self, object: &Value) -> Self {
        Self { object: format!("{} {}", kind(object), name(object)), ..self }
    }

    pub fn is_obstacle(&self) -> bool {
        self.severity == Severity::Obstacle
    }
}

/// The findings as text, with obstacles first. What is true of several objects is said once.
pub fn describe(findings: &[Finding]) -> String {
    let mut groups: Vec<(&Finding, Vec<&str>)> = Vec::new();
    for finding in findings {
        let is_alike = |it: &Finding| (it.severity, &it.text) == (finding.severity, &finding.text);
        match groups.iter_mut().find(|(first, _)| is_alike(first)) {
            Some((_, objects)) if objects.contains(&finding.object.as_str()) => {}
            Some((_, objects)) => objects.push(&finding.object),
            None => groups.push((finding, vec![&finding.object])),
        }
    }
    groups.sort_by_key(|(first, _)| first.severity);

    let mut lines = String::new();
    for (first, objects) in groups {
        let label = if first.is_obstacle() { "OBSTACLE" } else { "note" };
        lines += &format!("  {label:<9} {}\n", first.text.replace(char::is_control, " "));
        let mut places = objects[..objects.len().min(NAMED_OBJECTS)].join(", ");
        if objects.len() > NAMED_OBJECTS {
            places += &format!(" and {} more", objects.len() - NAMED_OBJECTS);
        }
        if !places.is_empty() {
            lines += &format!("  {:<9} in {}\n", "", places.replace(char::is_control, " "));
        }
    }
    lines
}
