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
      # Add any other MIG profile that pods name. Ignoring all of nvidia.com would take in NICs too.
      - {name: nvidia.com/mig-1g.5gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.6gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.10gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.12gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.18gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.20gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.23gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.24gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.35gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.45gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.47gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.10gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.12gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.20gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.24gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.35gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.45gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.47gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.48gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-3g.20gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-3g.40gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-3g.47gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-3g.48gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-3g.71gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-3g.90gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-3g.93gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.20gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.24gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.40gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.47gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.48gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.71gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.90gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.93gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-4g.96gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-7g.40gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-7g.80gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-7g.94gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-7g.96gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-7g.141gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-7g.180gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-7g.186gb, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.5gb.me, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.6gb.me, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.10gb.me, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.12gb.me, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.18gb.me, ignoredByScheduler: true}
      - {name: nvidia.com/mig-1g.23gb.me, ignoredByScheduler: true}
      - {name: nvidia.com/mig-2g.12gb.me, ignoredByScheduler: true}
