//! Every call that the client can make.

use http::Method;

/// A method and path of the API. A test checks each against Proxmox's published schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Route {
    Login,
    Permissions,
    Version,
    Resources,
    ClusterStatus,
    ClusterTasks,
    NextId,
    Pools,
    PciMappings,
    HaResources,
    AddHaResource,
    RemoveHaResource,
    HaGroups,
    AddHaGroup,
    UpdateHaGroup,
    RemoveHaGroup,
    HaRules,
    AddHaRule,
    UpdateHaRule,
    RemoveHaRule,
    Storages,
    Storage,
    CreateStorage,
    RemoveStorage,
    Certificates,
    NodeStatus,
    Vms,
    Containers,
    Networks,
    Tasks,
    TaskStatus,
    TaskLog,
    Download,
    Upload,
    Volumes,
    AllocateVolume,
    DeleteVolume,
    CreateVm,
    CloneVm,
    MakeTemplate,
    DestroyVm,
    Config,
    Pending,
    UpdateConfig,
    UpdateConfigInTask,
    MoveDisk,
    Resize,
    Status,
    Start,
    Shutdown,
    MigrationCheck,
    Migrate,
    AgentInterfaces,
    AgentFile,
    AgentHostName,
}

impl Route {
    pub fn method(self) -> Method {
        self.definition().0
    }

    /// The path as Proxmox's API reference writes it.
    pub fn template(self) -> &'static str {
        self.definition().1
    }

    fn definition(self) -> (Method, &'static str) {
        match self {
            Self::Login => (Method::POST, "/access/ticket"),
            Self::Permissions => (Method::GET, "/access/permissions"),
            Self::Version => (Method::GET, "/version"),
            Self::Resources => (Method::GET, "/cluster/resources"),
            Self::ClusterStatus => (Method::GET, "/cluster/status"),
            Self::ClusterTasks => (Method::GET, "/cluster/tasks"),
            Self::NextId => (Method::GET, "/cluster/nextid"),
            Self::Pools => (Method::GET, "/pools"),
            Self::PciMappings => (Method::GET, "/cluster/mapping/pci"),
            Self::HaResources => (Method::GET, "/cluster/ha/resources"),
            Self::AddHaResource => (Method::POST, "/cluster/ha/resources"),
            Self::RemoveHaResource => (Method::DELETE, "/cluster/ha/resources/{sid}"),
            Self::HaGroups => (Method::GET, "/cluster/ha/groups"),
            Self::AddHaGroup => (Method::POST, "/cluster/ha/groups"),
            Self::UpdateHaGroup => (Method::PUT, "/cluster/ha/groups/{group}"),
            Self::RemoveHaGroup => (Method::DELETE, "/cluster/ha/groups/{group}"),
            Self::HaRules => (Method::GET, "/cluster/ha/rules"),
            Self::AddHaRule => (Method::POST, "/cluster/ha/rules"),
            Self::UpdateHaRule => (Method::PUT, "/cluster/ha/rules/{rule}"),
            Self::RemoveHaRule => (Method::DELETE, "/cluster/ha/rules/{rule}"),
            Self::Storages => (Method::GET, "/storage"),
            Self::Storage => (Method::GET, "/storage/{storage}"),
            Self::CreateStorage => (Method::POST, "/storage"),
            Self::RemoveStorage => (Method::DELETE, "/storage/{storage}"),
            Self::Certificates => (Method::GET, "/nodes/{node}/certificates/info"),
            Self::NodeStatus => (Method::GET, "/nodes/{node}/status"),
            Self::Vms => (Method::GET, "/nodes/{node}/qemu"),
            Self::Containers => (Method::GET, "/nodes/{node}/lxc"),
            Self::MigrationCheck => (Method::GET, "/nodes/{node}/qemu/{vmid}/migrate"),
            Self::Migrate => (Method::POST, "/nodes/{node}/qemu/{vmid}/migrate"),
            Self::Networks => (Method::GET, "/nodes/{node}/network"),
            Self::Tasks => (Method::GET, "/nodes/{node}/tasks"),
            Self::TaskStatus => (Method::GET, "/nodes/{node}/tasks/{upid}/status"),
            Self::TaskLog => (Method::GET, "/nodes/{node}/tasks/{upid}/log"),
            Self::Download => (Method::POST, "/nodes/{node}/storage/{storage}/download-url"),
            Self::Upload => (Method::POST, "/nodes/{node}/storage/{storage}/upload"),
            Self::Volumes => (Method::GET, "/nodes/{node}/storage/{storage}/content"),
            Self::AllocateVolume => (Method::POST, "/nodes/{node}/storage/{storage}/content"),
            Self::DeleteVolume => {
                (Method::DELETE, "/nodes/{node}/storage/{storage}/content/{volume}")
            }
            Self::CreateVm => (Method::POST, "/nodes/{node}/qemu"),
            Self::CloneVm => (Method::POST, "/nodes/{node}/qemu/{vmid}/clone"),
            Self::MakeTemplate => (Method::POST, "/nodes/{node}/qemu/{vmid}/template"),
            Self::DestroyVm => (Method::DELETE, "/nodes/{node}/qemu/{vmid}"),
            Self::Config => (Method::GET, "/nodes/{node}/qemu/{vmid}/config"),
            Self::Pending => (Method::GET, "/nodes/{node}/qemu/{vmid}/pending"),
            Self::UpdateConfig => (Method::PUT, "/nodes/{node}/qemu/{vmid}/config"),
            Self::UpdateConfigInTask => (Method::POST, "/nodes/{node}/qemu/{vmid}/config"),
            Self::MoveDisk => (Method::POST, "/nodes/{node}/qemu/{vmid}/move_disk"),
            Self::Resize => (Method::PUT, "/nodes/{node}/qemu/{vmid}/resize"),
            Self::Status => (Method::GET, "/nodes/{node}/qemu/{vmid}/status/current"),
            Self::Start => (Method::POST, "/nodes/{node}/qemu/{vmid}/status/start"),
            Self::Shutdown => (Method::POST, "/nodes/{node}/qemu/{vmid}/status/shutdown"),
            Self::AgentFile => (Method::GET, "/nodes/{node}/qemu/{vmid}/agent/file-read"),
            Self::AgentHostName => (Method::GET, "/nodes/{node}/qemu/{vmid}/agent/get-host-name"),
            Self::AgentInterfaces => {
                (Method::GET, "/nodes/{node}/qemu/{vmid}/agent/network-get-interfaces")
            }
        }
    }
}
