# The head, which has no GPU, starts with at least two of the three workers.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: tune}
spec:
  rayVersion: "2.46.0"
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      metadata:
        annotations: {gpuslice.io/gang: tune, gpuslice.io/gang-size: "3"}
      spec:
        containers:
          - name: ray-head
            image: rayproject/ray:2.46.0
            resources:
              limits: {cpu: 2, memory: 4Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 3
      minReplicas: 2
      maxReplicas: 6
      rayStartParams: {num-gpus: "1"}
      template:
        metadata:
          annotations: {gpuslice.io/gang: tune, gpuslice.io/gang-size: "3"}
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.46.0-gpu
              resources:
                limits: {cpu: 4, memory: 16Gi, gpuslice.io/memory: 12Gi}
