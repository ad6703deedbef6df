# Two teams, for examples/cluster.yaml. batch borrows what research is guaranteed, and has to give
# some of it back. Then batch is within its own guarantee, so it keeps the rest.
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpus, namespace: research}
spec:
  hard: {guaranteed.gpuslice.io/memory: 60Gi, gpuslice.io/weight: "2"}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpus, namespace: batch}
spec:
  hard: {guaranteed.gpuslice.io/memory: 40Gi, limits.gpuslice.io/memory: 90Gi}
---
apiVersion: batch/v1
kind: Job
metadata: {name: render, namespace: batch}
spec:
  parallelism: 4
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: registry.example.com/renderer:1
          resources:
            limits: {gpuslice.io/memory: 20Gi}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: research}
spec:
  parallelism: 2
  template:
    metadata:
      annotations: {gpuslice.io/gang: train, gpuslice.io/gang-size: "2"}
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: registry.example.com/trainer:1
          resources:
            limits: {gpuslice.io/memory: 20Gi}
