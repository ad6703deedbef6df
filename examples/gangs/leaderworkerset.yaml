# Two copies of a model, each a gang of a leader and a worker.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: llm}
spec:
  replicas: 2
  startupPolicy: LeaderReady
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {role: leader}
        annotations: {gpuslice.io/gang: llm, gpuslice.io/gang-size: "2"}
      spec:
        containers:
          - name: leader
            image: registry.example.com/server:1
            resources:
              limits: {gpuslice.io/memory: 20Gi}
    workerTemplate:
      metadata:
        annotations: {gpuslice.io/gang: llm, gpuslice.io/gang-size: "2"}
      spec:
        containers:
          - name: worker
            image: registry.example.com/server:1
            resources:
              limits: {gpuslice.io/memory: 20Gi}
