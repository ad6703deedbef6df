# promtool test rules tests/monitoring/alert_cases.yaml
# Each check lists every alert that fires at that time, so it also shows that the others do not.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: all is well
    interval: 1m
    input_series:
      - &scheduler
        series: gpuslice_scheduler_ready{instance="s1"}
        values: 1x60
      - series: gpuslice_scheduler_agent_up{node="a", instance="s1"}
        values: 1x60
      - series: gpuslice_card_info{node="a"}
        values: 1x60
      - series: gpuslice_card_healthy{node="a", card="0", uuid="u"}
        values: 1x60
      - series: gpuslice_card_oversold{node="a", card="0", uuid="u"}
        values: 0x60
    promql_expr_test:
      - expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: a node is oversold once, whoever says so, and not for a moment
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_card_oversold{node="agent", card="0", uuid="u"}
        values: 1x10 0x20
      - series: gpuslice_card_oversold{node="both", card="0", uuid="u"}
        values: 1x10 0x20
      - series: gpuslice_scheduler_node_oversold_cards{node="both", instance="s1"}
        values: 1x10 stale
      - series: gpuslice_scheduler_node_oversold_cards{node="scheduler", instance="s1"}
        values: 1x10 stale
      - series: gpuslice_scheduler_node_oversold_cards{node="scheduler", instance="s2"}
        values: 1x10 stale
      - series: gpuslice_card_oversold{node="brief", card="0", uuid="u"}
        values: 0 0 0 1 1 1 1 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="GpusliceCardOversold", node="agent"}'
            value: 1
          - labels: '{alertname="GpusliceCardOversold", node="both"}'
            value: 1
          - labels: '{alertname="GpusliceCardOversold", node="scheduler"}'
            value: 1
      - {expr: *firing, eval_time: 15m, exp_samples: []}

  - name: a container is over its limit by more than the margin, and a dip does not end that
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_container_memory_limit_bytes{node="a", card="0", namespace="ml", pod="hog", container="c"}
        values: 1073741824x20
      - series: gpuslice_container_memory_used_bytes{node="a", card="0", namespace="ml", pod="hog", container="c"}
        values: 2147483648x4 1073741824 2147483648x4 1073741824x10
      - series: gpuslice_container_memory_limit_bytes{node="a", card="0", namespace="ml", pod="full", container="c"}
        values: 1073741824x20
      - series: gpuslice_container_memory_used_bytes{node="a", card="0", namespace="ml", pod="full", container="c"}
        values: 1140850688x20
      - series: gpuslice_container_memory_limit_bytes{node="a", card="0", namespace="ml", pod="cut", container="c"}
        values: 1073741824x20
      - series: gpuslice_container_memory_booked_bytes{node="a", card="0", namespace="ml", pod="cut", container="c"}
        values: 2147483648x20
      - series: gpuslice_container_memory_used_bytes{node="a", card="0", namespace="ml", pod="cut", container="c"}
        values: 2147483648x20
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="GpusliceContainerOverLimit", node="a", card="0", namespace="ml", pod="hog", container="c"}'
            value: 1
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="GpusliceContainerOverLimit", node="a", card="0", namespace="ml", pod="hog", container="c"}'
            value: 1
      - {expr: *firing, eval_time: 14m, exp_samples: []}
    alert_rule_test:
      - alertname: GpusliceContainerOverLimit
        eval_time: 3m
        exp_alerts:
          - exp_labels:
              {severity: warning, node: a, card: "0", namespace: ml, pod: hog, container: c}
            exp_annotations:
              summary: Pod ml/hog is over its GPU memory limit.
              description: >-
                Container c holds 1GiB more than its limit on card 0 of a. It has got past the
                limiter, or was not given that card, and its neighbours may run short. By default it
                is evicted only if it takes room that they have booked.

  - name: a card stays unhealthy, and another recovers from one fault
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_card_healthy{node="a", card="0", uuid="u"}
        values: 0x10 1x20
      - series: gpuslice_card_healthy{node="a", card="1", uuid="v"}
        values: 1x3 0x2 1x20
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="GpusliceCardUnhealthy", node="a", card="0", uuid="u"}'
            value: 1
      - {expr: *firing, eval_time: 18m, exp_samples: []}

  - name: an agent is silent to every replica, until its node is removed
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_agent_up{node="gone", instance="s1"}
        values: 0x10 stale
      - series: gpuslice_scheduler_agent_up{node="gone", instance="s2"}
        values: 0x10 stale
      - series: gpuslice_scheduler_agent_up{node="disputed", instance="s1"}
        values: 0x20
      - series: gpuslice_scheduler_agent_up{node="disputed", instance="s2"}
        values: 1x20
      - series: gpuslice_scheduler_agent_up{node="restarted", instance="s1"}
        values: 1x3 0x2 1x20
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="GpusliceAgentSilent", node="gone"}'
            value: 1
      - {expr: *firing, eval_time: 14m, exp_samples: []}

  - name: the only agent is silent
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_agent_up{node="a", instance="s1"}
        values: 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="GpusliceAgentSilent", node="a"}'
            value: 1

  - name: all agents are silent, which is one alert
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_agent_up{node="a", instance="s1"}
        values: 0x7 1x10
      - series: gpuslice_scheduler_agent_up{node="b", instance="s1"}
        values: 0x7 1x10
      - series: gpuslice_scheduler_agent_up{node="c", instance="s1"}
        values: 0x7 1x10
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="GpusliceAllAgentsSilent"}'
            value: 1
      - {expr: *firing, eval_time: 12m, exp_samples: []}

  - name: one replica is enough, and then it goes
    interval: 1m
    input_series:
      - series: gpuslice_scheduler_ready{instance="s1"}
        values: 1x9 stale
      - series: gpuslice_scheduler_ready{instance="s2"}
        values: 0x19 1x10
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - labels: '{alertname="GpusliceSchedulerDown"}'
            value: 1
      - {expr: *firing, eval_time: 24m, exp_samples: []}

  - name: a failover, and then no leader
    interval: 1m
    input_series:
      - series: gpuslice_scheduler_ready{instance="s1"}
        values: 1x30
      - series: gpuslice_scheduler_leading{instance="s1"}
        values: 0 0 1x7 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="GpusliceNoLeader"}'
            value: 1

  - name: no scheduler is scraped
    interval: 1m
    input_series:
      - series: gpuslice_card_info{node="a"}
        values: 1x60
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - labels: '{alertname="GpusliceSchedulerDown"}'
            value: 1

  - name: binds keep failing
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_binds_total{outcome="bound", instance="s1"}
        values: 0+1x40
      - series: gpuslice_scheduler_binds_total{outcome="rejected", instance="s1"}
        values: 0+1x15 15x25
      - series: gpuslice_scheduler_binds_total{outcome="unknown", instance="s2"}
        values: 0+1x15 15x25
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - labels: '{alertname="GpusliceBindsFailing"}'
            value: 1
      - {expr: *firing, eval_time: 30m, exp_samples: []}

  - name: one bind fails on an idle cluster, and refusals are no failures
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_binds_total{outcome="unknown", instance="s1"}
        values: 0 0 1x20
      - series: gpuslice_scheduler_binds_total{outcome="refused", instance="s1"}
        values: 0x7 1+5x20
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 13m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: filter is slow
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_decision_duration_seconds_bucket{verb="filter", le="0.5"}
        values: 0x15 100+100x20
      - series: gpuslice_scheduler_decision_duration_seconds_bucket{verb="filter", le="1.0"}
        values: 0+10x15 250+100x20
      - series: gpuslice_scheduler_decision_duration_seconds_bucket{verb="filter", le="+Inf"}
        values: 0+10x15 250+100x20
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - labels: '{alertname="GpusliceSlowDecisions"}'
            value: 1
      - {expr: *firing, eval_time: 30m, exp_samples: []}

  - name: a bind may wait for its agent
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_decision_duration_seconds_bucket{verb="bind", le="0.5"}
        values: 0x20
      - series: gpuslice_scheduler_decision_duration_seconds_bucket{verb="bind", le="1.0"}
        values: 0+10x20
      - series: gpuslice_scheduler_decision_duration_seconds_bucket{verb="bind", le="+Inf"}
        values: 0+10x20
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}

  - name: an agent answers and is not scraped
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_scheduler_agent_up{node="a", instance="s1"}
        values: 1x30
      - series: gpuslice_card_info{node="a"}
        values: _x20 1x10
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - labels: '{alertname="GpusliceAgentNotScraped", node="a"}'
            value: 1
      - {expr: *firing, eval_time: 25m, exp_samples: []}

  - name: target labels have replaced ours
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_container_memory_limit_bytes{pod="agent", exported_pod="train"}
        values: 1x20 stale
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - labels: '{alertname="GpusliceLabelsOverwritten"}'
            value: 1
      - {expr: *firing, eval_time: 28m, exp_samples: []}

  - name: a pod is idle for two hours, and not one that works in between or whose agent has gone
    interval: 1m
    input_series:
      - *scheduler
      - series: gpuslice_pod_idle_seconds{node="a", namespace="lab", pod="forgotten"}
        values: 6900+60x20 stale
      - series: gpuslice_pod_idle_seconds{node="a", namespace="lab", pod="pausing"}
        values: 6900+60x7 stale _x10 600+60x20
      - series: gpuslice_pod_idle_seconds{node="gone", namespace="lab", pod="unknown"}
        values: 6900+60x3 stale
      - series: gpuslice_container_idle_seconds{node="a", namespace="lab", pod="half", container="c"}
        values: 9000+60x30
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="GpuslicePodIdle", node="a", namespace="lab", pod="forgotten"}'
            value: 1
      - {expr: *firing, eval_time: 30m, exp_samples: []}
