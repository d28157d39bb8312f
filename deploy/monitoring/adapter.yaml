# Values for the Helm chart of prometheus-adapter, which hands each pod's load to the autoscaler.
rules:
  custom:
    - seriesQuery: stepserve_device_busy_seconds_total{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name: { matches: "^.*$", as: stepserve_load }
      # The share of the last minute that the busiest device spent in steps. That stops at 1, so every 16 requests
      # that wait for their first step add another 1.
      metricsQuery: >-
        max by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m]))
        + sum by (<<.GroupBy>>) (avg_over_time(stepserve_requests_waiting{<<.LabelMatchers>>}[1m])) / 16
