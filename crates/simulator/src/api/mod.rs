//! The routes of the API. Each module declares its own, beside their handlers.

mod access;
mod cluster;
pub mod ha;
mod mappings;
mod nodes;
mod pools;
pub mod qemu;
mod storage;
mod storage_config;
mod tasks;
mod transfer;

use std::{collections::BTreeMap, pin::Pin, sync::LazyLock};

use bytes::Bytes;
use http::Method;
use parking_lot::MutexGuard;

use crate::{
    Effect, Release, Simulator, Timing,
    error::{ApiError, Result},
    model::{State, access::ROOT},
    schema::{self, Declared, Kind},
    wire::request::{Parameters, unescape},
};

/// An authenticated request.
pub struct Call {
    pub simulator: Simulator,
    /// A user, or a token's whole ID.
    pub caller: String,
    /// The parameters from the path, the query and the body.
    pub values: BTreeMap<String, String>,
    pub file: Option<Bytes>,
    /// The effect of the fault that struck the request.
    pub effect: Option<Effect>,
    /// The index of its task, once it has forked.
    pub task: Option<usize>,
}

impl Call {
    pub fn new(
        simulator: Simulator,
        caller: String,
        in_path: BTreeMap<String, String>,
        given: Parameters,
    ) -> Self {
        let values = given.values.into_iter().chain(in_path).collect();
        Self { simulator, caller, values, file: given.file, effect: None, task: None }
    }

    /// A call about a VM that one of Proxmox's own daemons makes.
    pub fn by_root(simulator: &Simulator, node: &str, vmid: u32) -> Self {
        let in_path = [("node".into(), node.into()), ("vmid".into(), vmid.to_string())].into();
        Self::new(simulator.clone(), ROOT.to_owned(), in_path, Parameters::default())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// A parameter that validation has shown to be there.
    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some("1")
    }

    pub fn node(&self) -> &str {
        self.text("node")
    }

    pub fn vmid(&self) -> u32 {
        self.number("vmid").unwrap_or_default()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.simulator.state.lock()
    }

    pub fn timing(&self) -> &Timing {
        &self.simulator.profile.timing
    }

    pub fn is_v8(&self) -> bool {
        self.simulator.profile.release == Release::V8
    }

    /// Whether the caller is `root@pam` itself, and not one of its tokens.
    pub fn is_root(&self) -> bool {
        self.caller == ROOT
    }

    /// Passes if the caller has any one of `privileges` on `path`.
    pub fn require(&self, path: &str, privileges: &[&str]) -> Result<()> {
        self.state().access.check(&self.caller, path, privileges)
    }

    pub fn require_on_vm(&self, privilege: &str) -> Result<()> {
        self.require(&format!("/vms/{}", self.text("vmid")), &[privilege])
    }

    pub fn require_on_storage(&self, storage: &str, privileges: &[&str]) -> Result<()> {
        self.require(&format!("/storage/{storage}"), privileges)
    }
}

type Handler = Box<dyn Fn(Call) -> Pin<Box<dyn Future<Output = Result> + Send>> + Send + Sync>;

pub struct Route {
    method: Method,
    path: &'static str,
    permission: fn(&Call) -> Result<()>,
    parameters: Declared,
    takes_vm_config: bool,
    is_new_in_9: bool,
    /// Whether the node in the path runs it, and not the one that took the connection.
    pub is_proxied: bool,
    pub handler: Handler,
}

impl Route {
    /// A route that is open to any caller and takes only the parameters in its path.
    fn new<F>(method: Method, path: &'static str, handler: fn(Call) -> F) -> Self
    where
        F: Future<Output = Result> + Send + 'static,
    {
        let handler: Handler = Box::new(move |call| Box::pin(handler(call)));
        Self {
            method,
            path,
            permission: |_| Ok(()),
            parameters: &[],
            takes_vm_config: false,
            is_new_in_9: false,
            is_proxied: true,
            handler,
        }
    }

    fn needs(self, permission: fn(&Call) -> Result<()>) -> Self {
        Self { permission, ..self }
    }

    fn takes(self, parameters: Declared) -> Self {
        Self { parameters, ..self }
    }

    fn takes_vm_config(self) -> Self {
        Self { takes_vm_config: true, ..self }
    }

    fn unproxied(self) -> Self {
        Self { is_proxied: false, ..self }
    }

    fn since_9(self) -> Self {
        Self { is_new_in_9: true, ..self }
    }

    pub fn check_permission(&self, call: &Call) -> Result<()> {
        (self.permission)(call)
    }

    pub fn validate(&self, call: &Call) -> Result<()> {
        let is_in_path = |name: &str| self.path.split(['{', '*', '}']).any(|part| part == name);
        let problems = schema::problems(&call.values, self.parameters, |name| match name {
            "vmid" if is_in_path(name) => Some(schema::VMID),
            _ if is_in_path(name) => Some(Kind::Text),
            _ if self.takes_vm_config => qemu::keys::find(name).map(|key| key.kind),
            _ => None,
        });
        if problems.is_empty() { Ok(()) } else { Err(ApiError::parameters(problems)) }
    }
}

/// The route for a request, and the parameters in its path.
pub fn find(
    release: Release,
    method: &Method,
    path: &str,
) -> Result<(&'static Route, BTreeMap<String, String>)> {
    static ROUTER: LazyLock<matchit::Router<Vec<Route>>> = LazyLock::new(|| {
        let modules = [
            access::routes,
            cluster::routes,
            ha::routes,
            mappings::routes,
            nodes::routes,
            pools::routes,
            qemu::routes,
            storage::routes,
            storage_config::routes,
            tasks::routes,
            transfer::routes,
        ];
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        for route in modules.into_iter().flat_map(|routes| routes()) {
            by_path.entry(route.path).or_default().push(route);
        }
        let mut router = matchit::Router::new();
        for (path, routes) in by_path {
            let inserted = router.insert(path, routes);
            assert!(inserted.is_ok(), "{path}: {inserted:?}");
        }
        router
    });

    let found = ROUTER.at(path).ok().and_then(|found| {
        let route = found
            .value
            .iter()
            .find(|route| route.method == method)
            .filter(|route| release == Release::V9 || !route.is_new_in_9)?;
        Some((
            route,
            found.params.iter().map(|(name, value)| (name.to_owned(), unescape(value))).collect(),
        ))
    });
    found.ok_or_else(|| ApiError::new(501, format!("Method '{method} {path}' not implemented")))
}
