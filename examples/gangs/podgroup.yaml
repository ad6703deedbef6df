# Kubernetes' own form, from 1.36, with the feature gate GenericWorkload.
apiVersion: scheduling.k8s.io/v1alpha2
kind: PodGroup
metadata: {name: solve}
spec:
  schedulingPolicy:
    gang: {minCount: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {name: solve}
spec:
  completions: 2
  parallelism: 2
  template:
    spec:
      schedulingGroup: {podGroupName: solve}
      restartPolicy: Never
      containers:
        - name: solver
          image: registry.example.com/solver:1
          resources:
            limits: {gpuslice.io/gpu: 1}
