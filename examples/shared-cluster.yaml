# `kubectl get nodes,pods,leases -A -o yaml` from a made-up cluster, cut down to what is read.
# Try `gpuslice dashboard`, `top` or `explain` with `--cluster` and this file.
apiVersion: v1
kind: List
items:
  - kind: Node
    metadata:
      name: gpu-a
      annotations:
        gpuslice.io/inventory: |
          {"version": 1, "cards": [
            {"index": 0, "uuid": "GPU-a0", "model": "NVIDIA L40S", "total_mib": 46068,
             "reserved_mib": 609},
            {"index": 1, "uuid": "GPU-a1", "model": "NVIDIA L40S", "total_mib": 46068,
             "reserved_mib": 609},
            {"index": 2, "uuid": "GPU-a2", "model": "NVIDIA L40S", "total_mib": 46068,
             "reserved_mib": 609, "unmanaged_mib": 3072}]}
    status:
      allocatable: {cpu: 64, memory: 512Gi, gpuslice.io/gpu: 96}
  - kind: Node
    metadata:
      name: gpu-b
      annotations:
        gpuslice.io/inventory: |
          {"version": 1, "cards": [
            {"index": 0, "uuid": "GPU-b0", "model": "NVIDIA A100-SXM4-80GB", "total_mib": 81920,
             "reserved_mib": 767},
            {"index": 1, "uuid": "GPU-b1", "model": "NVIDIA A100-SXM4-80GB", "total_mib": 81920,
             "reserved_mib": 767, "mig": true, "instances": [
              {"profile": "3g.40gb", "memory_mib": 40192, "compute": 42, "start": 0, "size": 4,
               "devices": ["MIG-b1-0"]},
              {"profile": "2g.20gb", "memory_mib": 19968, "compute": 28, "start": 4, "size": 2,
               "devices": ["MIG-b1-1"]},
              {"profile": "1g.10gb", "memory_mib": 9728, "compute": 14, "start": 6, "size": 1,
               "devices": ["MIG-b1-2"]}]}]}
    status:
      allocatable: {cpu: 64, memory: 512Gi, gpuslice.io/gpu: 64}
  - kind: Node
    metadata:
      name: gpu-c
      annotations:
        gpuslice.io/inventory: |
          {"version": 1, "cards": [
            {"index": 0, "uuid": "GPU-c0", "model": "NVIDIA A10", "total_mib": 23028,
             "reserved_mib": 514},
            {"index": 1, "uuid": "GPU-c1", "model": "NVIDIA A10", "total_mib": 23028,
             "reserved_mib": 514},
            {"index": 2, "uuid": "GPU-c2", "model": "NVIDIA A10", "total_mib": 23028,
             "reserved_mib": 514, "fault": "it reported XID 79"}]}
    status:
      allocatable: {cpu: 64, memory: 512Gi, gpuslice.io/gpu: 96}
  - kind: Pod
    metadata:
      name: chat-0
      namespace: serving
      uid: pod-1
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-1", "grants": [
            {"container": "main", "uuid": "GPU-a0", "index": 0,
             "memory_mib": 20480, "compute": 50}]}
    spec:
      nodeName: gpu-a
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 20Gi, gpuslice.io/compute: 50}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: embedder
      namespace: serving
      uid: pod-2
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-2", "grants": [
            {"container": "main", "uuid": "GPU-a0", "index": 0,
             "memory_mib": 8192, "compute": 20}]}
    spec:
      nodeName: gpu-a
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 8Gi, gpuslice.io/compute: 20}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: notebook
      namespace: research
      uid: pod-3
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-3", "grants": [
            {"container": "main", "uuid": "GPU-a0", "index": 0,
             "memory_mib": 12288}]}
    spec:
      nodeName: gpu-a
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 12Gi}
    status:
      phase: Running
      containerStatuses: [{name: main, containerID: "containerd://3", state: {running: {}}}]
  - kind: Pod
    metadata:
      name: chat-1
      namespace: serving
      uid: pod-4
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-4", "grants": [
            {"container": "main", "uuid": "GPU-a1", "index": 1,
             "memory_mib": 20480, "compute": 50}]}
    spec:
      nodeName: gpu-a
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 20Gi, gpuslice.io/compute: 50}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: detector
      namespace: vision
      uid: pod-5
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-5", "grants": [
            {"container": "main", "uuid": "GPU-a1", "index": 1,
             "memory_mib": 16384, "compute": 30}]}
    spec:
      nodeName: gpu-a
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 16Gi, gpuslice.io/compute: 30}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: transcriber
      namespace: speech
      uid: pod-6
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-6", "grants": [
            {"container": "main", "uuid": "GPU-a2", "index": 2,
             "memory_mib": 24576}]}
    spec:
      nodeName: gpu-a
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 24Gi}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: finetune
      namespace: research
      uid: pod-7
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-7", "grants": [
            {"container": "main", "uuid": "GPU-b0", "index": 0,
             "memory_mib": 81153, "whole": true}]}
    spec:
      nodeName: gpu-b
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: reranker
      namespace: serving
      uid: pod-8
      annotations:
        gpuslice.io/isolation: mig
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-8", "grants": [
            {"container": "main", "uuid": "GPU-b1", "index": 1,
             "memory_mib": 40192, "compute": 42,
             "mig": {"profile": "3g.40gb", "memory_mib": 40192, "compute": 42,
                     "start": 0, "size": 4, "devices": ["MIG-b1-0"]}}]}
    spec:
      nodeName: gpu-b
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 36Gi}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: captioner
      namespace: vision
      uid: pod-9
      annotations:
        gpuslice.io/isolation: mig
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-9", "grants": [
            {"container": "main", "uuid": "GPU-b1", "index": 1,
             "memory_mib": 19968, "compute": 28,
             "mig": {"profile": "2g.20gb", "memory_mib": 19968, "compute": 28,
                     "start": 4, "size": 2, "devices": ["MIG-b1-1"]}}]}
    spec:
      nodeName: gpu-b
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 16Gi}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: synthesizer
      namespace: speech
      uid: pod-10
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-10", "grants": [
            {"container": "main", "uuid": "GPU-c0", "index": 0,
             "memory_mib": 10240, "compute": 40}]}
    spec:
      nodeName: gpu-c
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 10Gi, gpuslice.io/compute: 40}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: ocr
      namespace: vision
      uid: pod-11
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-11", "grants": [
            {"container": "main", "uuid": "GPU-c0", "index": 0,
             "memory_mib": 6144}]}
    spec:
      nodeName: gpu-c
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 6Gi}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: thumbnails
      namespace: batch
      uid: pod-12
      annotations:
        gpuslice.io/assignment: |
          {"version": 1, "uid": "pod-12", "grants": [
            {"container": "main", "uuid": "GPU-c1", "index": 1,
             "memory_mib": 8192}]}
    spec:
      nodeName: gpu-c
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 8Gi}
    status: {phase: Running}
  - kind: Pod
    metadata:
      name: pretrain
      namespace: research
      uid: pod-13
      creationTimestamp: "2026-03-02T09:18:00Z"
    spec:
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 2}
    status: {phase: Pending}
  - kind: Pod
    metadata:
      name: upscaler-0
      namespace: batch
      uid: pod-14
      creationTimestamp: "2026-03-02T09:53:30Z"
    spec:
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 20Gi}
    status: {phase: Pending}
  - kind: Pod
    metadata:
      name: upscaler-1
      namespace: batch
      uid: pod-15
      creationTimestamp: "2026-03-02T09:53:31Z"
    spec:
      schedulerName: gpuslice
      containers:
        - name: main
          resources:
            limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 20Gi}
    status: {phase: Pending}
  - apiVersion: coordination.k8s.io/v1
    kind: Lease
    metadata:
      name: gpu-a
      namespace: gpuslice
      labels: {gpuslice.io/agent: ""}
      annotations:
        gpuslice.io/usage: |
          {"version": 1, "cards": [
            {"uuid": "GPU-a0", "used_mib": 24960, "compute": 55, "tenants": [
              {"uid": "pod-1", "container": "main", "used_mib": 17920, "peak_mib": 19210,
               "compute": 41, "peak_compute": 50, "refused": 0, "seconds": 10800},
              {"uid": "pod-2", "container": "main", "used_mib": 5630, "peak_mib": 6890,
               "compute": 12, "peak_compute": 20, "refused": 0, "seconds": 14400},
              {"uid": "pod-3", "container": "main", "used_mib": 1410, "peak_mib": 2150,
               "compute": 2, "peak_compute": 35, "refused": 0, "seconds": 18000}]},
            {"uuid": "GPU-a1", "used_mib": 29410, "compute": 73, "tenants": [
              {"uid": "pod-4", "container": "main", "used_mib": 18150, "peak_mib": 19340,
               "compute": 46, "peak_compute": 50, "refused": 0, "seconds": 21600},
              {"uid": "pod-5", "container": "main", "used_mib": 11260, "peak_mib": 14900,
               "compute": 27, "peak_compute": 30, "refused": 0, "seconds": 7200}]},
            {"uuid": "GPU-a2", "used_mib": 22942, "compute": 58, "tenants": [
              {"uid": "pod-6", "container": "main", "used_mib": 19870, "peak_mib": 22480,
               "compute": 58, "peak_compute": 91, "refused": 0, "seconds": 10800}]}]}
    spec:
      holderIdentity: gpu-a
      leaseDurationSeconds: 20
      renewTime: "2026-03-02T10:00:00.000000Z"
  - apiVersion: coordination.k8s.io/v1
    kind: Lease
    metadata:
      name: gpu-b
      namespace: gpuslice
      labels: {gpuslice.io/agent: ""}
      annotations:
        gpuslice.io/usage: |
          {"version": 1, "cards": [
            {"uuid": "GPU-b0", "used_mib": 68400, "compute": 97, "tenants": [
              {"uid": "pod-7", "container": "main", "used_mib": 68400, "peak_mib": 74120,
               "compute": 97, "peak_compute": 100, "refused": 0, "seconds": 14400}]},
            {"uuid": "GPU-b1", "used_mib": 40200, "tenants": [
              {"uid": "pod-8", "container": "main", "used_mib": 27300, "peak_mib": 31050,
               "refused": 0, "seconds": 18000},
              {"uid": "pod-9", "container": "main", "used_mib": 12900, "peak_mib": 16420,
               "refused": 0, "seconds": 21600}]}]}
    spec:
      holderIdentity: gpu-b
      leaseDurationSeconds: 20
      renewTime: "2026-03-02T10:00:00.000000Z"
  - apiVersion: coordination.k8s.io/v1
    kind: Lease
    metadata:
      name: gpu-c
      namespace: gpuslice
      labels: {gpuslice.io/agent: ""}
      annotations:
        gpuslice.io/usage: |
          {"version": 1, "cards": [
            {"uuid": "GPU-c0", "used_mib": 11790, "compute": 31, "tenants": [
              {"uid": "pod-10", "container": "main", "used_mib": 7310, "peak_mib": 8820,
               "compute": 22, "peak_compute": 40, "refused": 0, "seconds": 7200},
              {"uid": "pod-11", "container": "main", "used_mib": 4480, "peak_mib": 5730,
               "compute": 9, "peak_compute": 31, "refused": 0, "seconds": 10800}]},
            {"uuid": "GPU-c1", "used_mib": 6020, "compute": 33, "tenants": [
              {"uid": "pod-12", "container": "main", "used_mib": 6020, "peak_mib": 7140,
               "compute": 33, "peak_compute": 64, "refused": 0, "seconds": 14400}]},
            {"uuid": "GPU-c2", "used_mib": 0, "compute": 0}]}
    spec:
      holderIdentity: gpu-c
      leaseDurationSeconds: 20
      renewTime: "2026-03-02T10:00:00.000000Z"
