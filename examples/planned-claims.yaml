# Three replicas with a share each, and two pods that have one whole card between them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpuslice.io
            capacity:
              requests:
                memory: 8Gi
                compute: 25
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embedder
spec:
  replicas: 3
  selector:
    matchLabels: {app: embedder}
  template:
    metadata:
      labels: {app: embedder}
    spec:
      resourceClaims: [{name: gpu, resourceClaimTemplateName: small}]
      containers: [{name: main, image: embedder, resources: {claims: [{name: gpu}]}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: lab
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.io
          selectors:
            - cel:
                expression: device.attributes["gpuslice.io"].productName.contains("L40S")
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
spec:
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      resourceClaims: [{name: gpu, resourceClaimName: lab}]
      containers: [{name: main, image: sweep, resources: {claims: [{name: gpu}]}}]
