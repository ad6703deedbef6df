# A node with NVIDIA's DRA driver, cut down from
# `kubectl get nodes,pods,resourceclaims,resourceslices -A -o yaml`. Two pods share one claim.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Node, metadata: {name: gpu-a}}
  - apiVersion: resource.k8s.io/v1
    kind: ResourceSlice
    metadata: {name: gpu-a-gpu.nvidia.com-x7k2p}
    spec:
      driver: gpu.nvidia.com
      nodeName: gpu-a
      pool: {name: gpu-a, generation: 1, resourceSliceCount: 1}
      devices:
        - name: gpu-0
          attributes:
            type: {string: gpu}
            uuid: {string: GPU-5d1c7a0e-3b52-4c1f-9e67-0a8f2b6d4c10}
            productName: {string: NVIDIA L40S}
            cudaComputeCapability: {version: 8.9.0}
          capacity:
            memory: {value: 46068Mi}
        - name: gpu-1
          attributes:
            type: {string: gpu}
            uuid: {string: GPU-b94e2f63-71ad-48c5-a2d0-6c3e9f15b721}
            productName: {string: NVIDIA L40S}
            cudaComputeCapability: {version: 8.9.0}
          capacity:
            memory: {value: 46068Mi}
  - apiVersion: resource.k8s.io/v1
    kind: ResourceClaim
    metadata: {name: model, namespace: serving}
    spec:
      devices:
        requests:
          - {name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}
    status:
      allocation:
        devices:
          results:
            - {request: gpu, driver: gpu.nvidia.com, pool: gpu-a, device: gpu-1}
      reservedFor:
        - {resource: pods, name: chat-0, uid: 0c6f1d52-8e1b-4a07-b3d9-52f7a4e08c11}
        - {resource: pods, name: chat-1, uid: 7a39c8e4-15d0-4f6b-9c22-e8b1d60f3a75}
  - apiVersion: v1
    kind: Pod
    metadata: {name: chat-0, namespace: serving, uid: 0c6f1d52-8e1b-4a07-b3d9-52f7a4e08c11}
    spec:
      nodeName: gpu-a
      resourceClaims: [{name: gpu, resourceClaimName: model}]
      containers: [{name: main, resources: {claims: [{name: gpu}]}}]
  - apiVersion: v1
    kind: Pod
    metadata: {name: chat-1, namespace: serving, uid: 7a39c8e4-15d0-4f6b-9c22-e8b1d60f3a75}
    spec:
      nodeName: gpu-a
      resourceClaims: [{name: gpu, resourceClaimName: model}]
      containers: [{name: main, resources: {claims: [{name: gpu}]}}]
  - apiVersion: v1
    kind: Pod
    metadata: {name: dns, namespace: kube-system}
    spec:
      nodeName: gpu-a
      containers: [{name: main}]
