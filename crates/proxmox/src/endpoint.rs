//! The address of the API.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use url::Url;

use crate::InvalidValue;

const API_ROOT: &str = "/api2/json";
const PORT: u16 = 8006;

/// The base URL of the API, ending in `/api2/json` whether or not the user wrote that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint(String);

impl FromStr for Endpoint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = |expected| InvalidValue::unquoted("the endpoint", expected);
        let mut url = Url::parse(&with_scheme(text.trim()))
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

/// A bare host is a Proxmox node. A URL with no port may be a proxy's, and keeps its usual meaning.
fn with_scheme(text: &str) -> String {
    if text.contains("://") {
        return text.to_owned();
    }
    let (authority, rest) = text.split_at(text.find(['/', '#', '?']).unwrap_or(text.len()));
    match authority.rsplit(']').next().is_some_and(|end| end.contains(':')) {
        true => format!("https://{text}"),
        false => format!("https://{authority}:{PORT}{rest}"),
    }
}

impl Endpoint {
    /// The API of the node of the same cluster that has `address`. A URL with no port may be a proxy's.
    pub fn of_node(&self, address: IpAddr) -> Self {
        let port = Url::parse(&self.0).ok().and_then(|url| url.port()).unwrap_or(PORT);
        Self(format!("https://{}{API_ROOT}", SocketAddr::new(address, port)))
    }

    /// Whether it has the port on which Proxmox itself listens.
    pub(crate) fn has_usual_port(&self) -> bool {
        Url::parse(&self.0).is_ok_and(|url| url.port() == Some(PORT))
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
    fn a_bare_host_gets_the_scheme_and_proxmoxs_port() {
        for (text, base) in [
            ("pve1", "pve1:8006"),
            (" 192.0.2.1/api2/json\r", "192.0.2.1:8006"),
            ("[2001:db8::1]", "[2001:db8::1]:8006"),
            ("pve1:8443/", "pve1:8443"),
            ("https://proxy.example", "proxy.example"),
        ] {
            assert_eq!(
                text.parse::<Endpoint>().unwrap().to_string(),
                format!("https://{base}/api2/json")
            );
        }
        assert!(["", "a b", "root@pve1"].iter().all(|text| text.parse::<Endpoint>().is_err()));
    }

    #[test]
    fn credentials_never_travel_in_the_clear_or_reach_the_error() {
        assert!("http://pve.example:8006".parse::<Endpoint>().is_err());
        let error = "https://root:hunter2@pve.example".parse::<Endpoint>().unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
