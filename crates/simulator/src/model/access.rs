//! Users, tokens, tickets and access control lists (`PVE::AccessControl`).

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;
use uuid::Uuid;

use crate::{
    error::{ApiError, Result},
    profile::Release,
};

pub const ROOT: &str = "root@pam";
const TICKET_TTL_SECONDS: u64 = 7200;

const PRIVILEGES: &str = "Datastore.Allocate Datastore.AllocateSpace Datastore.AllocateTemplate \
    Datastore.Audit Group.Allocate Mapping.Audit Mapping.Modify Mapping.Use Permissions.Modify \
    Pool.Allocate Pool.Audit Realm.Allocate Realm.AllocateUser SDN.Allocate SDN.Audit SDN.Use \
    Sys.AccessNetwork Sys.Audit Sys.Console Sys.Incoming Sys.Modify Sys.PowerMgmt Sys.Syslog \
    User.Modify VM.Allocate VM.Audit VM.Backup VM.Clone VM.Config.CDROM VM.Config.CPU \
    VM.Config.Cloudinit VM.Config.Disk VM.Config.HWType VM.Config.Memory VM.Config.Network \
    VM.Config.Options VM.Console VM.Migrate VM.PowerMgmt VM.Snapshot VM.Snapshot.Rollback";
const PRIVILEGES_8: &str = "VM.Monitor";
const PRIVILEGES_9: &str = "VM.GuestAgent.Audit VM.GuestAgent.FileRead \
    VM.GuestAgent.FileSystemMgmt VM.GuestAgent.FileWrite VM.GuestAgent.Unrestricted VM.Replicate";

/// Privileges on a path. A grant on a deeper path replaces what would be inherited.
#[derive(Clone, Debug)]
pub struct Grant {
    pub path: String,
    pub privileges: BTreeSet<String>,
    pub propagate: bool,
}

pub struct Ticket {
    pub user: String,
    pub csrf: String,
    issued: Instant,
}

pub struct Access {
    known_privileges: BTreeSet<String>,
    pub root_password: String,
    /// Secrets by token ID. No token has privilege separation: each has its user's rights.
    pub tokens: BTreeMap<String, String>,
    grants: BTreeMap<String, Vec<Grant>>,
    pub tickets: BTreeMap<String, Ticket>,
    /// The members of each resource pool.
    pub pools: BTreeMap<String, BTreeSet<u32>>,
}

/// The user behind a token, or the user itself.
pub fn user_of(caller: &str) -> &str {
    caller.split('!').next().unwrap_or(caller)
}

impl Access {
    pub fn new(release: Release) -> Self {
        let own = if release == Release::V8 { PRIVILEGES_8 } else { PRIVILEGES_9 };
        Self {
            known_privileges: PRIVILEGES
                .split(' ')
                .chain(own.split(' '))
                .map(String::from)
                .collect(),
            root_password: Uuid::new_v4().simple().to_string(),
            tokens: BTreeMap::new(),
            grants: BTreeMap::new(),
            tickets: BTreeMap::new(),
            pools: BTreeMap::new(),
        }
    }

    /// Replaces a user's grants. Fails with a privilege that this release does not have.
    pub fn set_grants(
        &mut self,
        user: &str,
        grants: Vec<Grant>,
    ) -> std::result::Result<(), String> {
        let mut privileges = grants.iter().flat_map(|grant| &grant.privileges);
        if let Some(unknown) = privileges.find(|name| !self.known_privileges.contains(*name)) {
            return Err(format!("invalid privilege '{unknown}'"));
        }
        self.grants.insert(user.to_owned(), grants);
        Ok(())
    }

    /// Takes away every grant on exactly `path`.
    pub fn clear_path(&mut self, path: &str) {
        self.grants.values_mut().for_each(|grants| grants.retain(|grant| grant.path != path));
    }

    /// Takes a VM that is being destroyed out of its pool, with every grant on it (`remove_vm_access`).
    pub fn forget_vm(&mut self, vmid: u32) {
        self.clear_path(&format!("/vms/{vmid}"));
        for members in self.pools.values_mut() {
            members.remove(&vmid);
        }
    }

    /// Returns the ticket and its CSRF token.
    pub fn issue_ticket(&mut self, user: &str) -> (String, String) {
        let ticket = format!("PVE:{user}:{}::{}==", self.tickets.len(), Uuid::new_v4().simple());
        let csrf = Uuid::new_v4().simple().to_string();
        let record = Ticket { user: user.to_owned(), csrf: csrf.clone(), issued: Instant::now() };
        self.tickets.insert(ticket.clone(), record);
        (ticket, csrf)
    }

    pub fn live_ticket(&self, ticket: &str) -> Option<&Ticket> {
        self.tickets
            .get(ticket)
            .filter(|ticket| ticket.issued.elapsed().as_secs() < TICKET_TTL_SECONDS)
    }

    /// The paths that any access control list names, those above them, and those of the pools' members.
    pub fn paths(&self) -> BTreeSet<String> {
        let members = self.pools.values().flatten();
        let mut paths = BTreeSet::from_iter(members.map(|vmid| format!("/vms/{vmid}")));
        for Grant { path, .. } in self.grants.values().flatten() {
            paths.extend(path.match_indices('/').skip(1).map(|(end, _)| path[..end].to_owned()));
            paths.insert(path.clone());
        }
        paths
    }

    /// The caller's privileges on `path`, each with whether it propagates.
    pub fn privileges(&self, caller: &str, path: &str) -> BTreeMap<&str, bool> {
        let user = user_of(caller);
        if user == ROOT {
            return self.known_privileges.iter().map(|name| (name.as_str(), true)).collect();
        }
        let of_pool = self.pool_grants(user, path).into_iter().map(|grant| (grant, false));
        let of_path = self.deepest_grants(user, path).map(|grant| (grant, grant.propagate));
        let mut held = BTreeMap::new();
        for (grant, propagates) in of_pool.chain(of_path) {
            held.extend(grant.privileges.iter().map(|name| (name.as_str(), propagates)));
        }
        held
    }

    pub fn pool_of(&self, vmid: u32) -> Option<&str> {
        self.pools.iter().find(|(_, members)| members.contains(&vmid)).map(|(name, _)| &**name)
    }

    /// The user's grants on the pool of the VM at `path`, which add to those on the VM (`compile_acl_path`).
    fn pool_grants(&self, user: &str, path: &str) -> Vec<&Grant> {
        let vmid = path.strip_prefix("/vms/").and_then(|number| number.parse().ok());
        match vmid.and_then(|vmid| self.pool_of(vmid)) {
            Some(pool) => self.deepest_grants(user, &format!("/pool/{pool}")).collect(),
            None => Vec::new(),
        }
    }

    /// The user's grants that decide on `path`.
    fn deepest_grants<'a, 'p>(
        &'a self,
        user: &str,
        path: &'p str,
    ) -> impl Iterator<Item = &'a Grant> + use<'a, 'p> {
        let reaches = move |grant: &&Grant| {
            let below = path.strip_prefix(grant.path.trim_end_matches('/'));
            grant.path == path || (grant.propagate && below.is_some_and(|it| it.starts_with('/')))
        };
        let grants = self.grants.get(user).into_iter().flatten().filter(reaches);
        let depth = grants.clone().map(|grant| grant.path.len()).max();
        grants.filter(move |grant| Some(grant.path.len()) == depth)
    }

    /// Passes if the caller has any one of `privileges`.
    pub fn check(&self, caller: &str, path: &str, privileges: &[&str]) -> Result<()> {
        let has_one = |held: &BTreeSet<String>| privileges.iter().any(|name| held.contains(*name));
        let is_allowed = match user_of(caller) {
            ROOT => has_one(&self.known_privileges),
            user => {
                self.deepest_grants(user, path).any(|grant| has_one(&grant.privileges))
                    || self.pool_grants(user, path).iter().any(|grant| has_one(&grant.privileges))
            }
        };
        if is_allowed {
            return Ok(());
        }
        Err(ApiError::new(
            403,
            format!("Permission check failed ({path}, {})", privileges.join("|")),
        ))
    }
}
