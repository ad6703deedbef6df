{{- if .Capabilities.APIVersions.Has "resource.k8s.io/v1" }}
{{- range include "gpuslice.classes" . | fromJsonArray }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: {{ . }}}
spec:
  selectors:
    - cel: {expression: device.driver == "gpuslice.io"}
    {{- if ne . "gpuslice.io" }}
    - cel: {expression: 'device.attributes["gpu.nvidia.com"].type == "{{ trimSuffix ".nvidia.com" . }}"'}
    {{- end }}
---
{{- end }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpuslice-claims}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
    - name: not-gpuslice
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:scheduler'
  validations:
    # The webhook has marked what was sent with a capacity.
    - expression: >-
        request.operation != 'CREATE' ||
        object.metadata.?annotations[?'gpuslice.io/asked-capacity'].orValue('') != 'true' ||
        (request.resource.resource == 'resourceclaims' ? dyn(object).spec : dyn(object).spec.spec)
          .?devices.?requests.orValue([]).exists(r, r.?exactly.?capacity.hasValue())
      message: >-
        it asks for a share of a card, but this cluster's feature gate DRAConsumableCapacity is off,
        so it would become a whole card; turn the gate on, or ask with the limit gpuslice.io/memory
      reason: Invalid
    # kubelet would give a second pod the first one's cards without asking the agent.
    - expression: >-
        request.operation != 'UPDATE' || !object.metadata.name.startsWith('gpuslice-delivery-') ||
        dyn(object).?status.?reservedFor.orValue([]).all(pod,
          dyn(oldObject).?status.?reservedFor.orValue([]).exists(had, had.uid == pod.uid))
      message: a claim that gpuslice has made for one pod cannot be used by another
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-claims}
spec:
  policyName: gpuslice-claims
  validationActions: [Deny]
