# The ledger is derived from pods' assignments, so only gpuslice may write them, and from the
# annotations in which a pod asks or another system records, so those may not change later.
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
    - name: updated
      expression: oldObject != null && request.resource.resource == 'pods' && has(oldObject.spec)
    - name: ours
      expression: >-
        variables.updated && (oldObject.spec.containers + oldObject.spec.?initContainers.orValue([]))
          .exists(c, 'gpuslice.io/gpu' in c.?resources.?limits.orValue({}))
    - name: placed
      expression: variables.updated && oldObject.spec.?nodeName.orValue('') != ''
  validations:
    - expression: variables.after == variables.before
      message: only gpuslice may set, change or remove the annotation gpuslice.io/assignment
      reason: Forbidden
    - expression: >-
        !variables.ours || ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices',
          'gpu-fraction-container-name', 'gpuslice.io/aliyun-unit'].all(key,
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
      message: >-
        gpu-fraction, gpu-memory, gpu-fraction-num-devices, gpu-fraction-container-name and
        gpuslice.io/aliyun-unit size a pod's share, and cannot change; create a new pod
      reason: Forbidden
    - expression: >-
        !variables.placed || ['gpu-fraction', 'gpu-memory', 'hami.io/vgpu-devices-allocated'].all(key,
          object.metadata.?annotations[?key].hasValue() ==
          oldObject.metadata.?annotations[?key].hasValue())
      message: >-
        gpu-fraction, gpu-memory and hami.io/vgpu-devices-allocated say that a pod holds a card, and
        cannot be added or removed once it is on a node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-assignments}
spec:
  policyName: gpuslice-assignments
  validationActions: [Deny]
