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
    # Only pods that mention gpuslice depend on the webhook being up.
    matchConditions:
      - name: mentions-gpuslice
        expression: >-
          object.metadata.?annotations.orValue({}).exists(key, key.startsWith('gpuslice.io/')) ||
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
            c.?resources.?limits.orValue({}).exists(key, key.startsWith('gpuslice.io/')) ||
            c.?resources.?requests.orValue({}).exists(key, key.startsWith('gpuslice.io/')))
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    timeoutSeconds: 10
