# One gang across three Jobs: a coordinator without a GPU, and two Jobs of two workers each.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: pretrain}
spec:
  successPolicy: {operator: All, targetReplicatedJobs: [coordinator]}
  failurePolicy: {maxRestarts: 2}
  replicatedJobs:
    - name: coordinator
      template:
        spec:
          backoffLimit: 0
          template:
            metadata:
              annotations: {gpuslice.io/gang: pretrain, gpuslice.io/gang-size: "5"}
            spec:
              containers:
                - name: coordinator
                  image: registry.example.com/trainer:1
                  resources:
                    requests: {cpu: 1, memory: 2Gi}
    - name: workers
      replicas: 2
      template:
        spec:
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              annotations: {gpuslice.io/gang: pretrain, gpuslice.io/gang-size: "5"}
            spec:
              containers:
                - name: worker
                  image: registry.example.com/trainer:1
                  resources:
                    limits: {gpuslice.io/memory: 20Gi}
