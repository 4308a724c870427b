# A rule in the CRD could not let the topology controller's dry run through: it cannot see annotations.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capve-immutable-templates
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        resources: [proxmoxclustertemplates, proxmoxmachinetemplates]
        operations: [UPDATE]
  validations:
    - expression: >-
        object.spec.template.spec == oldObject.spec.template.spec ||
        (request.dryRun && has(object.metadata.annotations) &&
        'topology.cluster.x-k8s.io/dry-run' in object.metadata.annotations)
      message: spec.template.spec cannot change; create a new template and refer to that
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capve-immutable-templates
spec:
  policyName: capve-immutable-templates
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capve-late-edits
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        resources: [proxmoxmachines]
        operations: [UPDATE]
  validations:
    - expression: >-
        (object.spec.all(field, field == 'highAvailability' || (field in oldObject.spec && object.spec[field] == oldObject.spec[field])) &&
        oldObject.spec.all(field, field == 'highAvailability' || field in object.spec)) ||
        !oldObject.metadata.?annotations[?'infrastructure.cluster.x-k8s.io/capve-claim'].orValue('').matches('"stage":"(Born|Started)"')
      message: the VM exists already, and this change does not reach it; replace the Machine instead
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capve-late-edits
spec:
  policyName: capve-late-edits
  validationActions: [Warn]
---
# `kubectl replace` drops the finalizer, and the manager puts it back. Until then, and for an object
# that is being deleted, nothing would keep the object from going before its VMs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capve-finalizers
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        resources: [proxmoxclusters, proxmoxmachines, proxmoxvms]
        operations: [UPDATE, DELETE]
  variables:
    - name: finalizer
      expression: request.kind.kind.lowerAscii() + '.infrastructure.cluster.x-k8s.io'
    - name: annotation
      expression: >-
        'infrastructure.cluster.x-k8s.io/capve-' + (request.kind.kind == 'ProxmoxCluster' ? 'records' : 'claim')
    - name: isInUse
      expression: has(oldObject.status) && ('claim' in dyn(oldObject.status) || 'records' in dyn(oldObject.status))
  validations:
    - expression: >-
        request.operation != 'DELETE' || !variables.isInUse ||
        variables.finalizer in oldObject.metadata.?finalizers.orValue([]) ||
        variables.annotation in oldObject.metadata.?annotations.orValue({})
      message: it has just been replaced, and the manager is about to put its finalizer back; try again
    - expression: >-
        request.operation != 'UPDATE' || !variables.isInUse || !has(oldObject.metadata.deletionTimestamp) ||
        !(variables.annotation in oldObject.metadata.?annotations.orValue({})) ||
        variables.finalizer in object.metadata.?finalizers.orValue([]) ||
        variables.annotation in object.metadata.?annotations.orValue({})
      message: it is being deleted, and replacing it would leave its VMs behind; use kubectl apply
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capve-finalizers
spec:
  policyName: capve-finalizers
  validationActions: [Deny]
