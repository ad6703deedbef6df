# Prometheus 2.42 or later. No rule names a job, and each gives one alert however many replicas
# report it. keep_firing_for bridges a restart or a missed scrape.
groups:
  - name: gpuslice
    rules:
      - alert: GpusliceCardOversold
        expr: |
          count by (node) (max by (node, uuid) (gpuslice_card_oversold) == 1)
          or max by (node) (gpuslice_scheduler_node_oversold_cards)
        for: 5m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations:
          summary: A card on {{ $labels.node }} has more booked than it can give.
          description: >-
            Oversold cards on {{ $labels.node }}: {{ $value }}. Their pods may run out of memory
            within their limits. The usual cause is a process outside gpuslice, or a container over
            its limit; see gpuslice_card_memory_unmanaged_bytes, and run `gpuslice audit`.

      # The margin is the agent's own for eviction: a full container may still load a kernel.
      # One that has been cut keeps its booking until it is below its new limit.
      - alert: GpusliceContainerOverLimit
        expr: |
          max by (node, card, namespace, pod, container) (
            gpuslice_container_memory_used_bytes - gpuslice_container_memory_limit_bytes
            unless gpuslice_container_memory_used_bytes - gpuslice_container_memory_booked_bytes
              <= 64 * 1024 * 1024
          ) > 64 * 1024 * 1024
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: Pod {{ $labels.namespace }}/{{ $labels.pod }} is over its GPU memory limit.
          description: >-
            Container {{ $labels.container }} holds {{ $value | humanize1024 }}B more than its limit
            on card {{ $labels.card }} of {{ $labels.node }}. It has got past the limiter, or was
            not given that card, and its neighbours may run short. By default it is evicted only if
            it takes room that they have booked.

      - alert: GpuslicePodIdle
        expr: max by (node, namespace, pod) (gpuslice_pod_idle_seconds) >= 2 * 3600
        for: 5m
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: Pod {{ $labels.namespace }}/{{ $labels.pod }} holds cards that it does not use.
          description: >-
            It has done nothing on its cards of {{ $labels.node }} for
            {{ $value | humanizeDuration }}. Ask its owner to end it, or have idle pods evicted with
            the chart's scheduler.evictIdleSeconds.

      - alert: GpusliceCardUnhealthy
        expr: min by (node, card, uuid) (gpuslice_card_healthy) == 0
        for: 5m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Card {{ $labels.card }} of {{ $labels.node }} is unhealthy.
          description: >-
            Card {{ $labels.uuid }} takes no new pods. The GpuUnhealthy event in
            `kubectl describe node {{ $labels.node }}` gives the cause. The card comes back by
            itself once its checks are clean.

      - alert: GpusliceAgentSilent
        expr: |
          max by (node) (gpuslice_scheduler_agent_up) == 0
          unless on () (
            count(max by (node) (gpuslice_scheduler_agent_up)) >= 3
            and max(gpuslice_scheduler_agent_up) == 0
          )
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: The gpuslice agent on {{ $labels.node }} is not answering.
          description: >-
            No pod is placed on {{ $labels.node }}, and its GPU containers cannot restart. The agent
            does not renew its Lease, or kubelet does not offer its slots; look at the node and at
            the agent's log. If the node has left gpuslice for good, remove its annotation
            gpuslice.io/inventory.

      # In the place of one alert for each node.
      - alert: GpusliceAllAgentsSilent
        expr: |
          count(max by (node) (gpuslice_scheduler_agent_up)) >= 3
          and max(gpuslice_scheduler_agent_up) == 0
        for: 5m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gpuslice agent is answering.
          description: >-
            No GPU pod is placed on any of the {{ $value }} nodes. Check that the agents run, that
            they and the scheduler reach the API server, and that they have the same --namespace.

      - alert: GpusliceSchedulerDown
        expr: absent(max(gpuslice_scheduler_ready) == 1)
        for: 3m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gpuslice scheduler is ready.
          description: >-
            New GPU pods cannot start; running ones are not affected. The scheduler is down, is not
            scraped, or cannot list nodes, pods, Leases and quotas. Its log says which.

      - alert: GpusliceNoLeader
        expr: max(gpuslice_scheduler_leading) == 0 and max(gpuslice_scheduler_ready) == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No gpuslice scheduler places pods.
          description: >-
            A replica is ready, but none leads. Look at who holds the Lease gpuslice-scheduler, and at
            the kube-scheduler containers of the scheduler's pods.

      # These two wait for longer than their window, so that one bad call cannot fire them.
      - alert: GpusliceBindsFailing
        expr: |
          sum(rate(gpuslice_scheduler_binds_total{outcome=~"rejected|unknown"}[5m]))
          / sum(rate(gpuslice_scheduler_binds_total[5m])) > 0.25
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: The API server does not take gpuslice's Bindings.
          description: >-
            {{ $value | humanizePercentage }} of binds fail. The FailedScheduling events of pending
            GPU pods have the API server's answer. Check the scheduler's account against
            the chart's roles and admission policies.

      - alert: GpusliceSlowDecisions
        expr: |
          histogram_quantile(0.9, sum by (le) (
            rate(gpuslice_scheduler_decision_duration_seconds_bucket{verb=~"filter|place"}[5m])
          )) > 0.5
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gpuslice scheduler is slow to choose cards.
          description: >-
            One decision in ten takes over {{ $value | humanizeDuration }}, and GPU pods queue
            behind it. Check whether the scheduler is short of CPU.

      - alert: GpusliceAgentNotScraped
        expr: |
          max by (node) (gpuslice_scheduler_agent_up) == 1 unless on (node) gpuslice_card_info
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: There are no metrics of the cards on {{ $labels.node }}.
          description: >-
            The agent on {{ $labels.node }} works, but the alerts on its cards and containers
            cannot fire. Start it with --metrics-address, and check that Prometheus scrapes it.

      - alert: GpusliceLabelsOverwritten
        expr: |
          count(
            gpuslice_container_memory_limit_bytes{exported_namespace!=""}
            or gpuslice_container_memory_limit_bytes{exported_pod!=""}
            or gpuslice_container_memory_limit_bytes{exported_container!=""}
            or gpuslice_scheduler_agent_up{exported_node!=""}
          )
        for: 15m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus replaces the labels of gpuslice's metrics.
          description: >-
            Alerts and the dashboard name gpuslice's own pods and nodes in the place of those that
            are measured. Scrape the agents and the scheduler with honor_labels: true.
