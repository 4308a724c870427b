//! Errors as Proxmox sends them.

use std::collections::BTreeMap;

pub(crate) type Result<T = serde_json::Value> = std::result::Result<T, ApiError>;

/// Why the simulator could not be started.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("cannot make the simulator's certificates")]
    Certificates(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error("cannot listen")]
    Listen(#[from] std::io::Error),
    #[error("a cluster needs at least one node")]
    NoNodes,
}

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: u16,
    pub message: String,
    /// What is wrong with each parameter, on a 400.
    pub errors: BTreeMap<String, String>,
    /// Whether pveproxy refuses the request before it has read the body, and so sends none itself.
    pub is_bare: bool,
}

impl ApiError {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), errors: BTreeMap::new(), is_bare: false }
    }

    pub fn bare(self) -> Self {
        Self { is_bare: true, ..self }
    }

    pub fn parameters(errors: BTreeMap<String, String>) -> Self {
        Self { errors, ..Self::new(400, "Parameter verification failed.") }
    }

    pub fn parameter(name: &str, problem: impl Into<String>) -> Self {
        Self::parameters([(name.to_owned(), problem.into())].into())
    }

    /// The text that a task ends with when this is raised inside it (`PVE::Exception::stringify`).
    pub fn flatten(&self) -> String {
        if self.status == 500 {
            return self.message.clone();
        }
        let details = self.errors.iter().map(|(name, problem)| format!(" {name}: {problem}"));
        format!("{} {}{}", self.status, self.message, details.collect::<String>())
    }

    pub fn prefixed(&self, prefix: &str) -> Self {
        format!("{prefix} {}", self.flatten()).into()
    }
}

/// Perl's `die`: every plain failure is a 500.
impl From<String> for ApiError {
    fn from(message: String) -> Self {
        Self::new(500, message)
    }
}

macro_rules! die {
    ($($format:tt)*) => {
        return Err($crate::error::ApiError::from(format!($($format)*)))
    };
}

pub(crate) use die;
