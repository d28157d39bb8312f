# Prometheus alert rules. With the Prometheus Operator, this is the `spec` of a PrometheusRule.
groups:
  - name: stepserve
    rules:
      - alert: StepserveDown
        expr: up{job=~".*stepserve.*"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      - alert: StepserveStalled
        expr: |
          sum without (model) (stepserve_requests_waiting) > 0
            and sum without (model) (rate(stepserve_steps_total[2m])) == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Requests wait on {{ $labels.instance }}, but no step ends. Restart it."

      # Leaves out the outcomes that are a client's own fault.
      - alert: StepserveFailing
        expr: |
          sum by (namespace, model) (rate(stepserve_requests_total{outcome="internal"}[5m]))
            / sum by (namespace, model) (rate(stepserve_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} raises on {{ $value | humanizePercentage }} of requests. The log has the errors."

      - alert: StepserveRefusing
        expr: |
          sum by (namespace, model) (rate(stepserve_requests_total{outcome="unavailable"}[5m]))
            / sum by (namespace, model) (rate(stepserve_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} turns away {{ $value | humanizePercentage }} of requests. Add replicas or memory."

      # `increase` would miss the first failure, which is when its series appears.
      - alert: StepserveLoadFailed
        expr: |
          count by (namespace, model) (
            stepserve_loads_total unless stepserve_loads_total{outcome="ok"}
              unless stepserve_loads_total == stepserve_loads_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "A load of {{ $labels.model }} failed, so any older version still serves. The log has the cause."

      - alert: StepserveQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model, le) (rate(stepserve_queue_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} wait a second or more to begin. Add replicas."

      - alert: StepserveOutOfMemory
        expr: sum by (namespace, model) (rate(stepserve_out_of_memory_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Batches of {{ $labels.model }} keep running out of memory. Lower max_batch, or add memory."

      - alert: StepservePreempting
        expr: sum by (namespace, model) (rate(stepserve_preemptions_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The KV cache of {{ $labels.model }} keeps filling up. Raise --kv-tokens, or add replicas."

      - alert: StepserveSequencesExpiring
        expr: sum by (namespace, model) (rate(stepserve_sequences_expired_total[5m])) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "Sequences of {{ $labels.model }} keep expiring. Clients omit sequence_end, or lose their replica."
