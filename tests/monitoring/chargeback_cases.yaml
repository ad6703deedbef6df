# For `promtool test rules`. The test runs them for each of the three counters.
rule_files: [../../deploy/monitoring/chargeback.yaml]
evaluation_interval: 2m
tests:
  - name: a pod that ended before its first scrape counts in full, and once
    interval: 1m
    input_series:
      - series: gpuslice_pod_booked_card_seconds_total{account="a", namespace="ml", model="T4"}
        values: _x5 7x15 stale
      - series: gpuslice_pod_counted_since_timestamp_seconds{account="a"}
        values: _x5 250x15 stale
    promql_expr_test:
      - expr: sum_over_time(namespace_model:gpuslice_booked_card_seconds:added[1h])
        eval_time: 50m
        exp_samples: [{labels: '{namespace="ml", model="T4"}', value: 7}]

  - name: a series that comes and goes between two evaluations counts
    interval: 1m
    input_series:
      - series: gpuslice_pod_booked_card_seconds_total{account="a", namespace="ml", model="T4"}
        values: _ 7 stale
      - series: gpuslice_pod_counted_since_timestamp_seconds{account="a"}
        values: _ 10 stale
    promql_expr_test:
      - expr: sum_over_time(namespace_model:gpuslice_booked_card_seconds:added[1h])
        eval_time: 30m
        exp_samples: [{labels: '{namespace="ml", model="T4"}', value: 7}]

  - name: an agent that comes back at another address after half an hour goes on from where it was
    interval: 1m
    input_series:
      - series: gpuslice_pod_booked_card_seconds_total{account="a", namespace="ml", model="T4", instance="1"}
        values: 0+60x10 stale
      - series: gpuslice_pod_booked_card_seconds_total{account="a", namespace="ml", model="T4", instance="2"}
        values: _x40 2400+60x10
      - series: gpuslice_pod_counted_since_timestamp_seconds{account="a"}
        values: 0x10 stale _x28 0x10
    promql_expr_test:
      - expr: sum_over_time(namespace_model:gpuslice_booked_card_seconds:added[1h])
        eval_time: 50m
        exp_samples: [{labels: '{namespace="ml", model="T4"}', value: 3000}]

  - name: after a gap of hours the gap is left out, and nothing counts twice
    interval: 2m
    input_series:
      - series: gpuslice_pod_booked_card_seconds_total{account="a", namespace="ml", model="T4"}
        values: 0+120x5 _x84 10800+120x5
      - series: gpuslice_pod_counted_since_timestamp_seconds{account="a"}
        values: 0x5 _x84 0x5
    promql_expr_test:
      - expr: sum_over_time(namespace_model:gpuslice_booked_card_seconds:added[4h])
        eval_time: 190m
        exp_samples: [{labels: '{namespace="ml", model="T4"}', value: 1200}]
