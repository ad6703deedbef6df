# For a stock kube-scheduler that runs beside `gpuslice scheduler`.
#
# Also give it --pod-max-in-unschedulable-pods-duration=20s. When it asks itself whether a new node
# helps a pod that lacked CPU, it counts the limits it was told to ignore, and waits five minutes.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: ${SCHEDULER_KUBECONFIG}
  qps: 500 # the default of 50 holds it to about 60 pods a second
  burst: 1000
leaderElection:
  leaderElect: false # run exactly one
# By default the extender sees only a sample of the nodes, and a pod may wait though it fits.
percentageOfNodesToScore: 100
podMaxBackoffSeconds: 2
profiles:
  - schedulerName: gpuslice
    plugins:
      # It would evict pods for CPU on nodes where the pod then gets no card, again and again.
      postFilter: {disabled: [{name: DefaultPreemption}]}
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    weight: 1
    nodeCacheCapable: true
    httpTimeout: 30s
    managedResources:
      - {name: gpuslice.io/gpu, ignoredByScheduler: true}
      - {name: gpuslice.io/memory, ignoredByScheduler: true}
      - {name: gpuslice.io/memory-percent, ignoredByScheduler: true}
      - {name: gpuslice.io/compute, ignoredByScheduler: true}
      - {name: nvidia.com/gpu, ignoredByScheduler: true}
      - {name: nvidia.com/gpumem, ignoredByScheduler: true}
      - {name: nvidia.com/gpumem-percentage, ignoredByScheduler: true}
      - {name: nvidia.com/gpucores, ignoredByScheduler: true}
      - {name: tencent.com/vcuda-core, ignoredByScheduler: true}
      - {name: tencent.com/vcuda-memory, ignoredByScheduler: true}
      - {name: aliyun.com/gpu-mem, ignoredByScheduler: true}
