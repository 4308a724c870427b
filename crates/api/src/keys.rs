//! Labels, annotations, finalizers and Secret keys.

/// Keeps a ProxmoxCluster until its machines are gone.
pub const CLUSTER_FINALIZER: &str = "proxmoxcluster.infrastructure.cluster.x-k8s.io";
/// Keeps a ProxmoxMachine until its VM and seed are gone.
pub const MACHINE_FINALIZER: &str = "proxmoxmachine.infrastructure.cluster.x-k8s.io";
/// Keeps a ProxmoxVM until its VM is gone, or no longer marked as its own.
pub const VM_FINALIZER: &str = "proxmoxvm.infrastructure.cluster.x-k8s.io";
/// Keeps a ProxmoxClusterIdentity while an object names it. A manager of only some objects adds a suffix.
pub const IDENTITY_FINALIZER: &str = "proxmoxclusteridentity.infrastructure.cluster.x-k8s.io";
/// Starts the finalizer on a credentials Secret, which all objects of one manager share.
pub const CREDENTIALS_FINALIZER_PREFIX: &str = "infrastructure.cluster.x-k8s.io/capve-";

/// Annotation that the controller writes: which VM a ProxmoxMachine or ProxmoxVM has claimed.
pub const CLAIM: &str = "infrastructure.cluster.x-k8s.io/capve-claim";
/// Annotation on a ProxmoxMachine or ProxmoxVM: `true` lets its deletion destroy disks that were attached by hand.
/// On a ProxmoxCluster, it does that for abandoned VMs.
pub const DESTROY_ATTACHED_DISKS: &str = "infrastructure.cluster.x-k8s.io/destroy-attached-disks";
/// Annotation on a ProxmoxMachine or ProxmoxVM: what to do about a VM that may be its own, and is not proven
/// to be. `take-over` takes that VM, and is then removed. `ignore` makes a new one.
pub const EXISTING_VM: &str = "infrastructure.cluster.x-k8s.io/existing-vm";
/// Annotation on a ProxmoxMachine or ProxmoxVM: `true` releases it if its deletion fails. Its VM is then left
/// to the ProxmoxCluster, or to a ProxmoxVM named `abandoned-<UUID>`.
pub const ABANDON: &str = "infrastructure.cluster.x-k8s.io/abandon";
/// Starts the annotation, named by UUID, that the controller writes for each abandoned VM.
pub const ABANDONED_PREFIX: &str = "abandoned.infrastructure.cluster.x-k8s.io/";
/// Annotation that the controller writes: the keys of the annotations in which it keeps records. It tells
/// a record that someone has removed from one that was lost with all the others.
pub const RECORDS: &str = "infrastructure.cluster.x-k8s.io/capve-records";
/// Annotation that the controller writes on an IPAddressClaim: the UUID of the VM that has its address, and has outlived its object.
pub const HELD_FOR: &str = "infrastructure.cluster.x-k8s.io/capve-held-for";
/// Annotation on an IPAddressClaim that another provider has named: the name that CAPVE would have given it.
pub const CLAIM_ALIAS: &str = "infrastructure.cluster.x-k8s.io/capve-alias";
/// Annotation that the controller writes on a ProxmoxCluster: the storages that it has made, and may remove.
pub const MADE_STORAGES: &str = "infrastructure.cluster.x-k8s.io/capve-made-storages";
/// Annotation that the controller writes on a ProxmoxCluster: the mark of the base templates that it may use and remove.
pub const INSTALLATION: &str = "infrastructure.cluster.x-k8s.io/capve-installation";
/// Annotation that the controller writes on a ProxmoxCluster, and on the Secret of ProxmoxVMs: the images that it looks after, and since when each is unused.
pub const IMAGES: &str = "infrastructure.cluster.x-k8s.io/capve-images";
/// The annotation of a ProxmoxVM that is the builder of a prepared image: what it builds, and how far it is.
pub const BUILD: &str = "infrastructure.cluster.x-k8s.io/capve-build";
/// The annotation that has a ProxmoxMachineTemplate's image prepared on every node. It lists Kubernetes
/// versions, among which `true` stands for those of the template's machines.
pub const PREPARE_AHEAD: &str = "infrastructure.cluster.x-k8s.io/prepare-ahead";
/// Annotation on a ProxmoxMachine: a regular expression that its node's name must match.
pub const NODE_REGEX: &str = "node.qemu-scheduler/regex";
/// Annotation on a ProxmoxMachine: the range of its VMID, such as `100-150`.
pub const VMID_RANGE: &str = "vmid.qemu-scheduler/range";
/// Annotation on a ProxmoxMachine: a regular expression that its VMID must match.
pub const VMID_REGEX: &str = "vmid.qemu-scheduler/regex";
/// Annotation on a Secret: the other namespaces that may use it, separated by commas, or `*`.
pub const ALLOWED_NAMESPACES: &str = "infrastructure.cluster.x-k8s.io/allowed-namespaces";
/// Label that the controller puts on credentials Secrets, so that it need watch no others.
pub const CREDENTIALS_LABEL: &str = "infrastructure.cluster.x-k8s.io/capve-credentials";

/// Label that the controller puts on a Node: the Proxmox node that its VM is on.
pub const HOST_LABEL: &str = "infrastructure.cluster.x-k8s.io/proxmox-node";
/// Annotation that the controller writes on a Node: the labels that it has set, and so may change.
pub const OWN_LABELS: &str = "infrastructure.cluster.x-k8s.io/capve-labels";

/// Secret key: an API token's ID, `user@realm!name`.
pub const TOKEN_ID: &str = "PROXMOX_TOKENID";
/// Secret key: that token's secret.
pub const TOKEN_SECRET: &str = "PROXMOX_SECRET";
/// Secret key: a user, `user@realm`.
pub const USER: &str = "PROXMOX_USER";
/// Secret key: that user's password.
pub const PASSWORD: &str = "PROXMOX_PASSWORD";
/// Secret key: the CA of the API's certificate, in PEM form.
pub const CA: &str = "ca.crt";
/// Secret key: the nodes' account that snippets are written as.
pub const SSH_USER: &str = "PROXMOX_SSH_USER";
/// Secret key: that account's Ed25519 or RSA key, without a passphrase.
pub const SSH_PRIVATE_KEY: &str = "PROXMOX_SSH_PRIVATE_KEY";
/// Secret key: that account's password.
pub const SSH_PASSWORD: &str = "PROXMOX_SSH_PASSWORD";

/// Keys that Cluster API and clusterctl define.
pub mod capi {
    /// Label: the Cluster that an object belongs to.
    pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
    /// Label: the machine is part of the control plane.
    pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
    /// Label: the machine's MachineDeployment.
    pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
    /// Label: the machine's MachineSet.
    pub const SET_NAME: &str = "cluster.x-k8s.io/set-name";
    /// The annotation that names the template which an object was made from.
    pub const CLONED_FROM_NAME: &str = "cluster.x-k8s.io/cloned-from-name";
    /// Label: which manager handles the object.
    pub const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";
    /// Annotation: controllers must leave the object alone.
    pub const PAUSED: &str = "cluster.x-k8s.io/paused";
    /// Annotation or label: another controller looks after the infrastructure cluster.
    pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
    /// Annotation: `clusterctl move` waits for this object to go.
    pub const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";
    /// Annotation: the object is being deleted because it now lives in another management cluster.
    pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
    /// Label: `clusterctl move` takes the object along.
    pub const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
}
