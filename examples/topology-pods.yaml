apiVersion: v1
kind: Pod
metadata: {name: notebook}
spec:
  containers:
    - name: main
      image: localhost/probe:1
      resources: {limits: {gpuslice.io/memory: 8Gi}}
---
apiVersion: v1
kind: Pod
metadata: {name: train}
spec:
  containers:
    - name: main
      image: localhost/probe:1
      resources: {limits: {gpuslice.io/gpu: 2}}
---
apiVersion: v1
kind: Pod
metadata:
  name: isolated
  annotations: {gpuslice.io/isolation: mig}
spec:
  containers:
    - name: main
      image: localhost/probe:1
      resources: {limits: {gpuslice.io/memory: 8Gi}}
---
apiVersion: v1
kind: Pod
metadata: {name: by-name}
spec:
  containers:
    - name: main
      image: localhost/probe:1
      resources: {limits: {nvidia.com/mig-1g.5gb: 1}}
