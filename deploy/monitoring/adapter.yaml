# Values for the Helm chart of prometheus-adapter, which hands the queue's depth to the autoscaler.
rules:
  custom:
    - seriesQuery: stepserve_requests_waiting{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      # Summed over a pod's models, and averaged so that one burst does not add a replica.
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
