# Three ranks that start together. Each finds rank 0 at train-0.train.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  template:
    metadata:
      annotations:
        gpuslice.io/gang: train
        gpuslice.io/gang-size: "3"
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: rank
          image: registry.example.com/trainer:1
          command: [torchrun, --nnodes=3, --master-addr=train-0.train, "--node-rank=$(JOB_COMPLETION_INDEX)", train.py]
          resources:
            limits: {gpuslice.io/memory: 12Gi}
