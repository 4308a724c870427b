//! The address of the API.

use std::{fmt, str::FromStr};

use url::Url;

use crate::InvalidValue;

const API_ROOT: &str = "/api2/json";

/// The base URL of the API, ending in `/api2/json` whether or not the user wrote that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint(String);

impl FromStr for Endpoint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = |expected| InvalidValue::unquoted("the endpoint", expected);
        let mut url = Url::parse(text.trim())
            .ok()
            .filter(|url| url.scheme() == "https")
            .ok_or_else(|| invalid("an HTTPS URL such as https://pve1.example:8006"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid("free of credentials, which belong in the Secret"));
        }
        // An address copied from the browser ends in the web interface's own state.
        url.set_query(None);
        url.set_fragment(None);
        let base = url.as_str().trim_end_matches('/');
        Ok(Self(format!("{}{API_ROOT}", base.strip_suffix(API_ROOT).unwrap_or(base))))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_api_root() {
        for tail in ["", "/", "/api2/json", "/api2/json/", "/#v1:0:18", "\n"] {
            let endpoint: Endpoint = format!("https://pve.example:8006{tail}").parse().unwrap();
            assert_eq!(endpoint.to_string(), "https://pve.example:8006/api2/json");
        }
    }

    #[test]
    fn credentials_never_travel_in_the_clear_or_reach_the_error() {
        assert!("http://pve.example:8006".parse::<Endpoint>().is_err());
        let error = "https://root:hunter2@pve.example".parse::<Endpoint>().unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
