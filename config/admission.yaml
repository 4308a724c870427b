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
