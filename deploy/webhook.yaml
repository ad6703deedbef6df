# Fill in the two variables, for example with envsubst.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: gpuslice}
webhooks:
  - name: pods.gpuslice.io
    clientConfig:
      url: https://${WEBHOOK_ADDRESS}/mutate
      caBundle: ${WEBHOOK_CA_BASE64}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    # Only pods that mention a GPU depend on the webhook being up.
    matchConditions:
      - name: mentions-a-gpu
        expression: >-
          object.metadata.?annotations.orValue({}).exists(key, key.startsWith('gpuslice.io/') || key in [
            'gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices', 'gpu-fraction-container-name',
            'nvidia.com/gpu', 'nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores',
            'tencent.com/vcuda-core', 'tencent.com/vcuda-memory', 'aliyun.com/gpu-mem',
            'hami.io/vgpu-devices-allocated']) ||
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
            [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked,
              asked.exists(key, key.startsWith('gpuslice.io/') || (string(asked[key]) != '0' &&
                key.matches('^(nvidia.com/(gpu|mig-)|tencent.com/vcuda-|aliyun.com/gpu-)')))))
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    timeoutSeconds: 10
