# The ledger is derived from pods' assignments, so only gpuslice may write them.
# The API server enforces this by itself, also while gpuslice is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-assignments}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A status update and a Binding can set annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  matchConditions:
    - name: not-gpuslice
      expression: >-
        !(request.userInfo.username in
          ['system:serviceaccount:gpuslice:scheduler', 'system:serviceaccount:gpuslice:agent'])
  variables:
    - name: after
      expression: "object.metadata.?annotations[?'gpuslice.io/assignment'].orValue('')"
    - name: before
      expression: >-
        oldObject == null ? '' : oldObject.metadata.?annotations[?'gpuslice.io/assignment'].orValue('')
  validations:
    - expression: variables.after == variables.before
      message: only gpuslice may set, change or remove the annotation gpuslice.io/assignment
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-assignments}
spec:
  policyName: gpuslice-assignments
  validationActions: [Deny]
