apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capve-manager
rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [proxmoxclusters, proxmoxclusteridentities, proxmoxmachines, proxmoxvms]
    verbs: [get, list, watch, patch]
  # For the builders of prepared images, and the objects that keep the records of abandoned VMs.
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [proxmoxvms]
    verbs: [create, delete]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources:
      - proxmoxclusters/status
      - proxmoxclusteridentities/status
      - proxmoxmachines/status
      - proxmoxmachinetemplates/status
      - proxmoxvms/status
    verbs: [patch]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [proxmoxinstancetypes, proxmoxmachinetemplates]
    verbs: [list, watch]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [proxmoxnodemaintenances, proxmoxrebalances]
    verbs: [get, list, watch]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [proxmoxnodemaintenances/status, proxmoxrebalances/status]
    verbs: [patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, machines]
    verbs: [list, watch]
  # For a drain that is allowed to replace machines.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [delete]
  # An API server with OwnerReferencesPermissionEnforcement asks for this before these may own claims.
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [proxmoxclusters/finalizers, proxmoxmachines/finalizers, proxmoxvms/finalizers]
    verbs: [update]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddressclaims]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddresses]
    verbs: [list, watch]
  # To see whether another provider acts on the same objects.
  - apiGroups: [clusterctl.cluster.x-k8s.io]
    resources: [providers]
    verbs: [list]
  # Its UID tells this management cluster's base templates from another's.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # An identity selects namespaces by their labels.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Bootstrap data and credentials. The manager deletes no Secret, but an API server with
  # OwnerReferencesPermissionEnforcement asks for that verb before it lets one be given an owner.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # To ask who wants the metrics, and whether they may have them.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capve-manager
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: capve-manager
subjects:
  - kind: ServiceAccount
    name: capve-manager
    namespace: capve-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capve-leader-election
  namespace: capve-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch]
  # To remember which VMs have been moved to or from this management cluster.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capve-leader-election
  namespace: capve-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: capve-leader-election
subjects:
  - kind: ServiceAccount
    name: capve-manager
    namespace: capve-system
