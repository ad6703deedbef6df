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
        !(request.userInfo.username in ['system:serviceaccount:{{ .Release.Namespace }}:scheduler',
          'system:serviceaccount:{{ .Release.Namespace }}:agent'])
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
          .exists(c, {{ include "gpuslice.hasSlots" . }}) ||
        variables.updated && 'gpuslice.io/claimed' in oldObject.metadata.?annotations.orValue({})
    # The other systems complete their records from these namespaces.
    - name: guarded
      expression: >-
        variables.updated && oldObject.spec.?nodeName.orValue('') != '' &&
        !request.userInfo.username.matches(
          '^system:serviceaccount:({{ join "|" .Values.otherSystemsNamespaces }}):')
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: oldAnnotations
      expression: oldObject.metadata.?annotations.orValue({})
    - name: changed
      expression: >-
        variables.annotations.filter(key, !(key in variables.oldAnnotations)) +
        variables.oldAnnotations.filter(key, !(key in variables.annotations) ||
          variables.annotations[key] != variables.oldAnnotations[key])
  validations:
    - expression: variables.after == variables.before
      message: only gpuslice may set, change or remove the annotation gpuslice.io/assignment
      reason: Forbidden
    - expression: >-
        !('gpuslice.io/evict' in variables.annotations) ||
        (oldObject != null && 'gpuslice.io/evict' in variables.oldAnnotations)
      message: only gpuslice may set the annotation gpuslice.io/evict
      reason: Forbidden
    - expression: >-
        !('scheduler.gpuslice.io/kept-room' in variables.annotations) ||
        (oldObject == null ? object.metadata.annotations['scheduler.gpuslice.io/kept-room'] == '' :
          !('scheduler.gpuslice.io/kept-room' in variables.changed))
      message: only gpuslice may set the annotation scheduler.gpuslice.io/kept-room
      reason: Forbidden
    {{- range list "scheduler.gpuslice.io/gang-bound" "scheduler.gpuslice.io/resize" "gpuslice.io/claimed" }}
    - expression: >-
        variables.annotations[?'{{ . }}'].orValue('') ==
        (oldObject == null ? '' : variables.oldAnnotations[?'{{ . }}'].orValue(''))
      message: only gpuslice may set, change or remove the annotation {{ . }}
      reason: Forbidden
    {{- end }}
    - expression: >-
        !variables.ours || namespaceObject.metadata.?labels[?'gpuslice.io/allow-growth'].orValue('') != 'true' ||
        [oldObject.metadata, object.metadata].map(m,
          m.?labels.orValue({}).exists(key, key.startsWith('kueue.x-k8s.io/')) ||
          m.?annotations.orValue({}).exists(key, key.startsWith('kueue.x-k8s.io/'))) != [true, false]
      message: Kueue's labels and annotations keep a pod from growing beyond its limits, and cannot all be removed
      reason: Forbidden
    - expression: >-
        !variables.ours || !variables.changed.exists(key, key in ['gpu-fraction', 'gpu-memory',
          'gpu-fraction-num-devices', 'gpu-fraction-container-name', 'gpuslice.io/aliyun-unit',
          'gpuslice.io/isolation', 'nvidia.com/vgpu-mode', 'volcano.sh/vgpu-mode',
          'gpuslice.io/volcano-memory-factor'] || key.matches('^(nvidia.com|kai.scheduler)/container[.]'))
      message: >-
        KAI's gpu-fraction, gpu-memory and container annotations, gpuslice.io/aliyun-unit,
        gpuslice.io/volcano-memory-factor, gpuslice.io/isolation and vgpu-mode size a pod's share,
        and cannot change; create a new pod
      reason: Forbidden
    - expression: >-
        !variables.guarded || !(
          variables.changed.exists(key, key in ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices',
            'hami.io/vgpu-devices-allocated', '4pd.io/vgpu-ids-new',
            'ALIYUN_COM_GPU_MEM_IDX', 'ALIYUN_COM_GPU_MEM_DEV'] ||
            (key.matches('^(nvidia.com|kai.scheduler)/container[.].+[.](gpu-memory[.].+|gpu-compute[.]request|gpus[.]devices)$') &&
              !request.userInfo.username.startsWith('system:serviceaccount:kai-scheduler:')) ||
            (key in ['volcano.sh/vgpu-ids-new', 'volcano.sh/gpu-index', 'scheduling.koordinator.sh/device-allocated'] &&
              !request.userInfo.username.matches('^system:serviceaccount:(volcano|koordinator)-system:')) ||
            (key.startsWith('tencent.com/predicate-gpu-idx-') && key in variables.oldAnnotations)) ||
          oldObject.metadata.?labels.orValue({}).exists(key, key.startsWith('runai-gpu-group') &&
            object.metadata.?labels.orValue({})[?key].orValue('') != oldObject.metadata.labels[key]))
      message: >-
        the annotations and labels in which another GPU system records a pod's card
        cannot be added or changed once it is on a node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpuslice-assignments}
spec:
  policyName: gpuslice-assignments
  validationActions: [Deny]
