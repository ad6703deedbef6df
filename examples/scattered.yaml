# Two nodes after a scale-down, as `kubectl get nodes,pods -A -o yaml` would save them, cut short.
kind: List
items:
  - kind: Node
    metadata:
      name: node-1
      annotations:
        gpuslice.io/inventory: >-
          {"version": 1, "cards": [
            {"index": 0, "uuid": "GPU-node-1-0", "model": "NVIDIA L4", "total_mib": 23034},
            {"index": 1, "uuid": "GPU-node-1-1", "model": "NVIDIA L4", "total_mib": 23034}]}
    status: {allocatable: {gpuslice.io/gpu: "64"}}
  - kind: Node
    metadata:
      name: node-2
      annotations:
        gpuslice.io/inventory: >-
          {"version": 1, "cards": [
            {"index": 0, "uuid": "GPU-node-2-0", "model": "NVIDIA L4", "total_mib": 23034},
            {"index": 1, "uuid": "GPU-node-2-1", "model": "NVIDIA L4", "total_mib": 23034}]}
    status: {allocatable: {gpuslice.io/gpu: "64"}}
  - kind: Pod
    metadata:
      name: embed-a
      uid: embed-a
      ownerReferences: [{kind: ReplicaSet, name: embed, controller: true}]
      annotations:
        gpuslice.io/assignment: >-
          {"version": 1, "uid": "embed-a", "grants":
            [{"container": "main", "uuid": "GPU-node-1-0", "index": 0, "memory_mib": 4096}]}
    spec:
      nodeName: node-1
      containers: [{name: main, resources: {limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 4Gi}}}]
    status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
  - kind: Pod
    metadata:
      name: embed-b
      uid: embed-b
      ownerReferences: [{kind: ReplicaSet, name: embed, controller: true}]
      annotations:
        gpuslice.io/assignment: >-
          {"version": 1, "uid": "embed-b", "grants":
            [{"container": "main", "uuid": "GPU-node-2-0", "index": 0, "memory_mib": 4096}]}
    spec:
      nodeName: node-2
      containers: [{name: main, resources: {limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 4Gi}}}]
    status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
  - kind: Pod
    metadata:
      name: rerank-a
      uid: rerank-a
      ownerReferences: [{kind: ReplicaSet, name: rerank, controller: true}]
      annotations:
        gpuslice.io/assignment: >-
          {"version": 1, "uid": "rerank-a", "grants":
            [{"container": "main", "uuid": "GPU-node-1-1", "index": 1, "memory_mib": 6144}]}
    spec:
      nodeName: node-1
      containers: [{name: main, resources: {limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 6Gi}}}]
    status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
  - kind: Pod
    metadata:
      name: rerank-b
      uid: rerank-b
      ownerReferences: [{kind: ReplicaSet, name: rerank, controller: true}]
      annotations:
        gpuslice.io/assignment: >-
          {"version": 1, "uid": "rerank-b", "grants":
            [{"container": "main", "uuid": "GPU-node-2-1", "index": 1, "memory_mib": 6144}]}
    spec:
      nodeName: node-2
      containers: [{name: main, resources: {limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 6Gi}}}]
    status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
  - kind: Pod
    metadata:
      name: notebook
      uid: notebook
      annotations:
        gpuslice.io/assignment: >-
          {"version": 1, "uid": "notebook", "grants":
            [{"container": "main", "uuid": "GPU-node-2-1", "index": 1, "memory_mib": 8192}]}
    spec:
      nodeName: node-2
      containers: [{name: main, resources: {limits: {gpuslice.io/gpu: 1, gpuslice.io/memory: 8Gi}}}]
    status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
  - kind: Pod
    metadata: {name: train, uid: train}
    spec:
      schedulerName: gpuslice
      containers: [{name: main, resources: {limits: {gpuslice.io/gpu: 1}}}]
    status: {phase: Pending}
