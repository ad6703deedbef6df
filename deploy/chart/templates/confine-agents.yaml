# RBAC cannot say "its own node". A pod's token names the pod's node, and this compares the two.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-agents}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status, pods]
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [leases]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:agent'
  variables:
    - name: own
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - name: kind
      expression: request.resource.resource
    # Neither the driver nor the node of a slice can change.
    - name: slice
      expression: "dyn(request.operation == 'CREATE' ? object : oldObject)"
    - name: node
      expression: >-
        variables.kind == 'pods' ? oldObject.spec.?nodeName.orValue('') :
        variables.kind == 'resourceslices' ? variables.slice.spec.?nodeName.orValue('') :
        variables.kind != 'events' ? object.metadata.name :
        object.involvedObject.?kind.orValue('') == 'Node' ? object.involvedObject.name :
        object.?source.?host.orValue('')
    {{- range list "labels" "annotations" }}
    - name: {{ . }}
      expression: >-
        [object.metadata.?{{ . }}.orValue({})].map(after, [oldObject.metadata.?{{ . }}.orValue({})].map(before,
          after.filter(key, !(key in before)) +
          before.filter(key, !(key in after) || after[key] != before[key])))[0][0]
    {{- end }}
  validations:
    - expression: variables.own != '' && variables.node == variables.own
      message: a gpuslice agent may write only to its own node, that node's pods and its Lease
      reason: Forbidden
    - expression: >-
        variables.kind != 'resourceslices' ||
        (variables.slice.spec.driver == 'gpuslice.io' && variables.slice.spec.pool.name == variables.own)
      message: a gpuslice agent may write only the ResourceSlices of gpuslice.io in its own node's pool
      reason: Forbidden
    - expression: >-
        !(variables.kind in ['pods', 'nodes']) || (
          dyn(object).spec == dyn(oldObject).spec &&
          object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
          object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
          variables.annotations.all(key, key.startsWith('gpuslice.io/')) &&
          variables.labels.all(key, variables.kind == 'nodes' && key.startsWith('nvidia.com/')))
      message: a gpuslice agent may change only gpuslice's annotations, and its node's nvidia.com labels
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-agents}
spec:
  policyName: gpuslice-agents
  validationActions: [Deny]
