# The values of the first chart, which are all that an upgrade with --reuse-values has.
image:
  repository: localhost/gpuslice
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
policy: least-waste
minReadySeconds: 10
gpuPods:
  tolerate: [nvidia.com/gpu]
  runtimeClassName: ""
webhook:
  port: 10250
  namespaceSelector: {}
scheduler:
  replicas: 2
  dialects: all
  namespaceDialects: {}
  aliyunUnit: GiB
  evictOverLimit: false
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  kubeScheduler:
    repository: registry.k8s.io/kube-scheduler
    tag: ""
    moreIgnoredResources: []
    resources:
      requests: {cpu: 100m, memory: 128Mi}
agent:
  handover: cdi
  cdi:
    kind: nvidia.com/gpu
    dirs: [/etc/cdi, /var/run/cdi]
  driverRoot: /
  runtimeClassName: ""
  kubeletDir: /var/lib/kubelet
  stateDir: /var/lib/gpuslice
  topologyPolicy: auto
  headroom: "0"
  tenants: 32
  burst: false
  dynamicMig: ""
  evictOverLimit: true
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  nodeSelector: {}
  gpuLabels:
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
    - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
    - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  simulated:
    cards: []
    driver: 580.65.06
pools: {}
otherSystemsNamespaces: [kube-system, hami-system]
metrics:
  podMonitor: false
  labels: {}
priorityQuota: false
