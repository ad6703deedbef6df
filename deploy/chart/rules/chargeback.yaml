# Card-seconds by namespace and model, to be added up with sum_over_time. increase() would not do:
# it misses what a series has counted before its first sample, which is all of a short pod.
#
# The first rule of each pair notes how far each account has counted. The second takes away what the
# first noted last time, so a late scrape or a missed evaluation only puts card-time off. An account
# with no such note is counted from zero if it is too young to have had one, and otherwise from now.
groups:
  - name: gpuslice-chargeback
    interval: 2m
    rules:
      - record: account:gpuslice_booked_card_seconds:max
        expr: |
          max by (account, namespace, model) (
            max_over_time(gpuslice_pod_booked_card_seconds_total[10m])
          )
      - record: namespace_model:gpuslice_booked_card_seconds:added
        expr: |
          sum by (namespace, model) (
            account:gpuslice_booked_card_seconds:max
            - last_over_time(account:gpuslice_booked_card_seconds:max[2h] offset 1s)
            or
            account:gpuslice_booked_card_seconds:max and on (account)
            max_over_time(gpuslice_pod_counted_since_timestamp_seconds[10m]) > time() - 2 * 3600
          )

      - record: account:gpuslice_used_card_seconds:max
        expr: |
          max by (account, namespace, model) (
            max_over_time(gpuslice_pod_used_card_seconds_total[10m])
          )
      - record: namespace_model:gpuslice_used_card_seconds:added
        expr: |
          sum by (namespace, model) (
            account:gpuslice_used_card_seconds:max
            - last_over_time(account:gpuslice_used_card_seconds:max[2h] offset 1s)
            or
            account:gpuslice_used_card_seconds:max and on (account)
            max_over_time(gpuslice_pod_counted_since_timestamp_seconds[10m]) > time() - 2 * 3600
          )

      - record: account:gpuslice_unmeasured_card_seconds:max
        expr: |
          max by (account, namespace, model) (
            max_over_time(gpuslice_pod_unmeasured_card_seconds_total[10m])
          )
      - record: namespace_model:gpuslice_unmeasured_card_seconds:added
        expr: |
          sum by (namespace, model) (
            account:gpuslice_unmeasured_card_seconds:max
            - last_over_time(account:gpuslice_unmeasured_card_seconds:max[2h] offset 1s)
            or
            account:gpuslice_unmeasured_card_seconds:max and on (account)
            max_over_time(gpuslice_pod_counted_since_timestamp_seconds[10m]) > time() - 2 * 3600
          )
