# The image is the test cluster's. Its `probe` prints the cards it sees and then sleeps.
apiVersion: apps/v1
kind: Deployment
metadata: {name: serve}
spec:
  replicas: 3
  selector:
    matchLabels: {app: serve}
  template:
    metadata:
      labels: {app: serve}
    spec:
      containers:
        - name: model
          image: localhost/probe:1
          resources:
            limits: {gpuslice.io/memory: 6Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: train
  annotations: {gpuslice.io/models: L40S}
spec:
  containers:
    - name: train
      image: localhost/probe:1
      resources:
        limits: {gpuslice.io/gpu: 1}
