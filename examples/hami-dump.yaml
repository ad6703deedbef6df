# `kubectl get nodes,pods -A -o yaml` from a made-up HAMi cluster, cut down to what `audit` reads.
apiVersion: v1
kind: List
items:
  - kind: Node
    metadata:
      name: gpu-1
      annotations:
        hami.io/node-nvidia-register: GPU-a,10,15360,100,NVIDIA-Tesla T4,0,true:GPU-b,10,15360,100,NVIDIA-Tesla T4,0,true
  - kind: Pod
    metadata:
      name: train
      namespace: ml
      annotations: {hami.io/vgpu-devices-allocated: "GPU-a,NVIDIA,10000,50:;"}
    spec:
      nodeName: gpu-1
      containers:
        - name: main
          resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 10k, nvidia.com/gpucores: 50}}
  - kind: Pod
    metadata:
      name: serve
      namespace: web
      annotations: {hami.io/vgpu-devices-allocated: "GPU-a,NVIDIA,6000,0:;"}
    spec:
      nodeName: gpu-1
      containers:
        - name: main
          resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 6k}}
