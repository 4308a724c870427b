//! Condition types and their reasons.

/// The type of a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[non_exhaustive]
pub enum ConditionType {
    /// On a machine: its VM runs. On a cluster or an identity: Proxmox answers. Cluster API mirrors it.
    /// On a ProxmoxVM: its VM exists, in the power state that is asked for.
    Ready,
    /// Controllers leave the object alone.
    Paused,
    /// On a machine or ProxmoxVM: nothing is left to do. Trouble that leaves the VM running shows only here.
    Reconciled,
    /// On a machine: its IP addresses are in its status. On a ProxmoxVM with addresses from pools: its claims hold them.
    AddressesKnown,
    /// On a machine: its guest has become a Node.
    Bootstrapped,
    /// On a cluster or an identity: Proxmox has quorum, and some node has the storages that a machine needs.
    Schedulable,
    /// On a cluster or an identity: the credentials have the privileges that every machine needs.
    Authorized,
    /// On a cluster: some node has each bridge that its machines name.
    BridgesAvailable,
    /// On a cluster: there is room for the extra machine that a rollout starts with.
    CapacityAvailable,
    /// On a cluster: no abandoned VM is left to destroy.
    CleanedUp,
    /// On a cluster whose endpoint is from a pool: its claim still holds that address.
    EndpointHeld,
    /// On a cluster with failure domains: each has a node that can take a VM.
    FailureDomainsAvailable,
    /// On a cluster that has a kubeconfig: its Nodes have their labels and provider IDs.
    NodesLabeled,
    /// On a machine that was put in a failure domain: its VM is still there.
    InFailureDomain,
    /// On a machine that asks for HA: Proxmox would start its VM on another node.
    HighlyAvailable,
    /// On a ProxmoxVM: its config is as its spec says, and in force.
    InSync,
    /// On a cluster: every VM, seed and disk that this installation has on its Proxmox has an object.
    NoOrphans,
    /// On a control plane machine, or a VM with a required rule: it is where those want it.
    WellPlaced,
    /// On a cluster: no Proxmox node is passed over because work keeps failing there.
    NodesWorking,
    /// On a ProxmoxNodeMaintenance: its node gets no new VM.
    Cordoned,
    /// On a ProxmoxNodeMaintenance that drains: no VM of this installation is on its node.
    Drained,
    /// On a ProxmoxNodeMaintenance: no guest runs on its node, and the others keep quorum without it.
    SafeToReboot,
    /// On a ProxmoxRebalance: every VM is spread, and keeps its required rules.
    Balanced,
}

/// The reason of a condition or a warning event. None is final: each clears once its cause is gone.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray,
)]
#[non_exhaustive]
pub enum Reason {
    /// All is as the condition's type says.
    AsExpected,
    /// Proxmox answers, and accepts the credentials.
    Connected,
    /// The VM runs.
    VMRunning,
    /// The object or its Cluster is paused.
    Paused,
    /// Neither the object nor its Cluster is paused.
    NotPaused,

    /// No Cluster or Machine owns the object yet.
    WaitingForOwner,
    /// The Cluster or its ProxmoxCluster is missing or not provisioned.
    WaitingForClusterInfrastructure,
    /// The Machine has no bootstrap data yet.
    WaitingForBootstrapData,
    /// A Proxmox node is downloading the image.
    DownloadingImage,
    /// The VM is being created, configured or started.
    Provisioning,
    /// A VM's seed is being put back, its HA entries written, or a ProxmoxVM's config or power changed.
    Updating,
    /// The VM is being destroyed, or the cluster waits for its machines to go.
    Deleting,
    /// The guest agent has not reported an address.
    WaitingForGuestAgent,
    /// The guest runs, and has not become a Node yet.
    WaitingForNode,
    /// A request went unanswered, and could still take effect.
    WaitingForProxmox,
    /// The check depends on another, which has failed.
    NotChecked,

    /// A field or annotation has a value that cannot be used.
    InvalidSpec,
    /// The credentials Secret is missing, incomplete, or not open to this namespace; or the identity is missing.
    InvalidCredentials,
    /// A call to the Kubernetes API failed.
    KubernetesError,
    /// Proxmox, or the VM's node, does not answer.
    ProxmoxUnreachable,
    /// Proxmox's certificate is not trusted.
    CertificateNotTrusted,
    /// Proxmox refuses the token or password.
    AuthenticationFailed,
    /// The credentials lack a privilege.
    PermissionDenied,
    /// An option needs the `root@pam` password.
    RootRequired,
    /// Proxmox VE is older than 8.4.
    UnsupportedVersion,
    /// The node at the endpoint has no quorum.
    NoQuorum,
    /// The endpoint leads to another Proxmox cluster than the one that has the VM.
    WrongSite,
    /// Proxmox refused a request, or a task failed.
    ProxmoxError,
    /// A Proxmox task has shown no progress for 5 minutes. It is still waited for.
    TaskOverdue,

    /// No node has room, or no VMID is free.
    Unschedulable,
    /// No node has a usable storage.
    StorageUnavailable,
    /// The resource pool does not exist.
    PoolUnavailable,
    /// No node has the bridge.
    BridgeUnavailable,
    /// The image could not be downloaded, or is not in its format.
    ImageDownloadFailed,
    /// The downloaded image does not have the given checksum.
    ImageChecksumMismatch,

    /// cloud-init, or the bootstrap command that it ran, failed in the guest.
    BootstrapFailed,
    /// The guest has not become a Node within the manager's `--bootstrap-timeout`.
    BootstrapOverdue,

    /// The VM is off.
    VMStopped,
    /// The VM is paused, suspended or halted by an I/O error.
    VMPaused,
    /// The VM has a lock in Proxmox.
    VMLocked,
    /// The VM was started once, and no longer exists.
    VMMissing,
    /// A VM that is or may be the object's own exists, and the credentials may not see it.
    VMHidden,
    /// A VM that looks like the object's own is another's, or nothing proves whose it is.
    VMOwnedByAnother,
    /// Several VMs look like the object's own.
    VMAmbiguous,
    /// A machine was released before its VM could be destroyed.
    VMAbandoned,
    /// Proxmox has VMs, seeds or disks of this installation that no object names.
    OrphansFound,
    /// An abandoned VM has the machine's static address.
    AddressHeld,
    /// The guest has another address than the one that it began with.
    AddressChanged,
    /// Destroying the VM would lose something that someone meant to keep.
    DeletionBlocked,

    /// In an event: a Proxmox task succeeded, but logged warnings.
    TaskWarnings,
    /// In an event: Proxmox destroyed the VM and failed to free its disk.
    DiskLeftBehind,
    /// In an event: a VM that may be a remnant of the machine's was not touched.
    VMLeftAlone,

    /// The IPAM provider has not handed out an address yet.
    WaitingForAddress,
    /// The IPAM provider has no usable address, or a running machine has lost its claim.
    AddressUnavailable,
    /// A node cannot be reached or logged in to over SSH, or snippets cannot be written there.
    SnippetsNotWritable,
    /// A node's SSH host key is not trusted.
    HostKeyNotTrusted,
    /// The snippet that CAPPX wrote is not on the node that its VM is on.
    SnippetMissing,
    /// CAPPX had begun the machine, and nothing proves which VM is its own.
    VMHalfMade,
    /// In an event: a storage that the cluster had made was not removed with it.
    StorageLeftBehind,

    /// The base template that the VM is to be cloned from is being built.
    BuildingTemplate,
    /// A builder VM is preparing the image.
    PreparingImage,
    /// The image's preparation failed, or took too long. It is tried again after a pause.
    PreparationFailed,
    /// The template or volume is missing, ambiguous, or cannot be used where the machine may go.
    ImageUnavailable,
    /// No node has a free device of a PCI mapping.
    DeviceUnavailable,
    /// The machine's ProxmoxInstanceType does not exist.
    InstanceTypeMissing,

    /// The ProxmoxCluster has no failure domain of the name that the Machine gives.
    FailureDomainUnknown,
    /// No node of a failure domain can take a VM, or it names a node that does not exist.
    FailureDomainUnavailable,
    /// The VM is on a node outside its Machine's failure domain.
    LeftFailureDomain,
    /// The VM cannot be enrolled in HA, or join a group or rule, as its spec says.
    HighAvailabilityFailed,
    /// The VM is enrolled in HA, but cannot move, or is not kept apart from its group.
    FailoverLimited,
    /// The workload cluster's API does not answer, or refuses.
    WaitingForWorkloadCluster,
    /// The cluster's kubeconfig Secret cannot be used.
    InvalidKubeconfig,
    /// A Node has another provider ID than its machine.
    ProviderIDMismatch,
    /// A Node has the taint that only a cloud controller manager removes.
    WaitingForCloudController,

    /// A ProxmoxVM's config differs from its spec.
    OutOfSync,
    /// Changes to a ProxmoxVM's config take effect when it is next started.
    PendingRestart,
    /// The VM to adopt does not exist, or is not the one that the spec describes.
    AdoptionRefused,
    /// The VM is to be destroyed once someone else has shut it down.
    WaitingForShutdown,
    /// The image is larger than the root disk that was asked for.
    RootDiskLarger,
    /// VMs are being moved to other nodes.
    Migrating,
    /// A migration has failed.
    MigrationFailed,
    /// Some VM that should move cannot.
    MigrationBlocked,
    /// Guests run on the node.
    GuestsRunning,
    /// The Proxmox cluster would lose its quorum without the node.
    QuorumAtRisk,
    /// The node is offline.
    NodeOffline,
    /// No Proxmox cluster that an object names has such a name or node.
    SiteUnknown,
    /// Several Proxmox clusters could be meant.
    SiteAmbiguous,
    /// The object only shows what would be done.
    DryRun,
    /// The machine shares its node with another of its control plane.
    ControlPlaneStacked,
    /// A required affinity or anti-affinity rule is broken.
    RuleBroken,
    /// A failover may put the machine beside another of its control plane.
    NotKeptApart,
    /// Work keeps failing on a Proxmox node.
    NodeFailing,

    /// The identity's `allowedNamespaces` does not have the object's namespace.
    NamespaceNotAllowed,
    /// The spec names something, or takes a VM, that its identity does not allow.
    OutOfBounds,
    /// The VM, or its growth, does not fit in the quota of its namespace.
    QuotaExceeded,
}
