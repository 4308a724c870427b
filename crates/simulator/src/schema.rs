//! Checks parameters against their declarations, with the messages of `PVE::JSONSchema`.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use regex::Regex;

use crate::model::property;

pub const UNKNOWN: &str =
    "property is not defined in schema and the schema does not allow additional properties";
pub const MISSING: &str = "property is missing and it is not optional";

pub type Declared = &'static [(&'static str, Kind)];

/// What a parameter may hold.
#[derive(Clone, Copy)]
pub enum Kind {
    Text,
    MaxLength(usize),
    Bool,
    Integer(i64, i64),
    Number(f64, f64),
    OneOf(&'static [&'static str]),
    Pattern(&'static str),
    /// A pattern with its own complaint.
    Format(&'static str, &'static str),
    /// A property string: its default key and its keys.
    Properties(Option<&'static str>, Declared),
    Required(&'static Kind),
}

pub const COUNT: Kind = Kind::Integer(0, i64::MAX);
pub const VMID: Kind = Kind::Format("[1-9][0-9]{2,8}", "value does not look like a valid VM ID");
pub const STORAGE_ID: Kind =
    Kind::Format(r"(?i)[a-z][a-z0-9\-_.]*[a-z0-9]", "storage ID contains illegal characters");
pub const DNS_NAME: Kind = Kind::Format(
    r"(?i)([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)*[a-z0-9]([a-z0-9-]*[a-z0-9])?",
    "value does not look like a valid DNS name",
);

pub fn declaration(declared: Declared, name: &str) -> Option<Kind> {
    declared.iter().find(|(declared, _)| *declared == name).map(|(_, kind)| *kind)
}

/// The problem with each parameter that has one. `extra` declares what `declared` does not.
pub fn problems(
    given: &BTreeMap<String, String>,
    declared: Declared,
    extra: impl Fn(&str) -> Option<Kind>,
) -> BTreeMap<String, String> {
    let missing = declared
        .iter()
        .filter(|(name, kind)| matches!(kind, Kind::Required(_)) && !given.contains_key(*name))
        .map(|(name, _)| (name.to_string(), MISSING.to_owned()));
    let wrong = given.iter().filter_map(|(name, value)| {
        let kind = declaration(declared, name).or_else(|| extra(name));
        let problem = kind.map_or(Err(UNKNOWN.to_owned()), |kind| kind.check(name, value)).err()?;
        Some((name.clone(), problem))
    });
    missing.chain(wrong).collect()
}

impl Kind {
    fn check(self, name: &str, value: &str) -> Result<(), String> {
        let wrong_type = |name: &str| format!("type check ('{name}') failed - got '{value}'");
        let require = |holds: bool, problem: String| holds.then_some(()).ok_or(problem);
        let within = |number: f64, min: f64, max: f64| {
            require(number >= min, format!("value must have a minimum value of {min}"))?;
            require(number <= max, format!("value must have a maximum value of {max}"))
        };
        match self {
            Self::Text => Ok(()),
            Self::Required(kind) => kind.check(name, value),
            Self::MaxLength(max) => require(
                value.chars().count() <= max,
                format!("value may only be {max} characters long"),
            ),
            Self::Bool => require(matches!(value, "0" | "1"), wrong_type("boolean")),
            Self::Integer(min, max) => {
                let number: i64 = value.parse().map_err(|_| wrong_type("integer"))?;
                within(number as f64, min as f64, max as f64)
            }
            Self::Number(min, max) => {
                within(value.parse().map_err(|_| wrong_type("number"))?, min, max)
            }
            Self::OneOf(values) => require(
                values.contains(&value),
                format!(
                    "value '{value}' does not have a value in the enumeration '{}'",
                    values.join(", ")
                ),
            ),
            Self::Pattern(pattern) => {
                require(matches(pattern, value), "value does not match the regex pattern".into())
            }
            Self::Format(pattern, why) => {
                require(matches(pattern, value), format!("invalid format - {why}\n"))
            }
            Self::Properties(default_key, declared) => {
                check_properties(name, value, default_key, declared)
            }
        }
    }
}

fn check_properties(
    parameter: &str,
    text: &str,
    default_key: Option<&str>,
    declared: Declared,
) -> Result<(), String> {
    let mut given =
        property::parse(text, default_key).map_err(|why| format!("invalid format - {why}\n"))?;
    // Only inside a property string may a boolean be a word.
    for (name, value) in &mut given {
        match (declaration(declared, name), value.to_lowercase().as_str()) {
            (Some(Kind::Bool), "on" | "yes" | "true") => *value = "1".into(),
            (Some(Kind::Bool), "off" | "no" | "false") => *value = "0".into(),
            _ => {}
        }
    }
    match problems(&given, declared, |_| None).first_key_value() {
        Some((name, problem)) => Err(property_problem(parameter, name, problem)),
        None => Ok(()),
    }
}

/// The complaint about one property of a parameter that is a property string.
pub fn property_problem(parameter: &str, property: &str, problem: &str) -> String {
    format!("invalid format - format error\n{parameter}.{property}: {problem}\n")
}

/// Whether `pattern` matches the whole of `value`.
pub fn matches(pattern: &'static str, value: &str) -> bool {
    static COMPILED: Mutex<Option<HashMap<&str, Option<Regex>>>> = Mutex::new(None);
    let mut compiled = COMPILED.lock();
    let regex = compiled.get_or_insert_default().entry(pattern);
    let regex = regex.or_insert_with(|| Regex::new(&format!("^(?:{pattern})$")).ok());
    regex.as_ref().is_some_and(|regex| regex.is_match(value))
}
