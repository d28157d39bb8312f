# For `promtool test rules`. Beside each series that should fire is a healthy one that should not.
rule_files:
  - ../../deploy/monitoring/alerts.yaml
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="stepserve", instance="a"}', values: 1 0x9 }
      - { series: 'up{job="stepserve", instance="restarted"}', values: 1 0 0 1x7 }
      - { series: 'up{job="other", instance="c"}', values: 0x10 }
    alert_rule_test:
      - { alertname: StepserveDown, eval_time: 4m }
      - alertname: StepserveDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, job: stepserve, instance: a }
            exp_annotations: { summary: a does not answer. Read its log. }

  - interval: 1m
    input_series:
      - { series: 'stepserve_requests_waiting{instance="a", model="m"}', values: 3x10 }
      - { series: 'stepserve_steps_total{instance="a", model="m"}', values: 0 50 100x8 }
      - { series: 'stepserve_requests_waiting{instance="busy", model="m"}', values: 3x10 }
      - { series: 'stepserve_steps_total{instance="busy", model="m"}', values: 0+50x10 }
      - { series: 'stepserve_steps_total{instance="busy", model="unused"}', values: 0x10 }
      - { series: 'stepserve_requests_waiting{instance="idle", model="m"}', values: 0x10 }
      - { series: 'stepserve_steps_total{instance="idle", model="m"}', values: 7x10 }
    alert_rule_test:
      - { alertname: StepserveStalled, eval_time: 4m }
      - alertname: StepserveStalled
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "Requests wait on a, but no step ends. Restart it." }

  - interval: 1m
    input_series:
      - { series: 'stepserve_requests_total{model="m", outcome="ok"}', values: 0+88x20 }
      - { series: 'stepserve_requests_total{model="m", outcome="internal"}', values: 0+2x20 }
      - { series: 'stepserve_requests_total{model="m", outcome="unavailable"}', values: 0+10x20 }
      - { series: 'stepserve_requests_total{model="misused", outcome="invalid_argument"}', values: 0+990x20 }
      - { series: 'stepserve_requests_total{model="misused", outcome="internal"}', values: 0+5x20 }
      - { series: 'stepserve_requests_total{model="misused", outcome="unavailable"}', values: 0+40x20 }
    alert_rule_test:
      - { alertname: StepserveFailing, eval_time: 4m }
      - alertname: StepserveFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, model: m }
            exp_annotations: { summary: m raises on 2% of requests. The log has the errors. }
      - { alertname: StepserveRefusing, eval_time: 9m }
      - alertname: StepserveRefusing
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: m turns away 10% of requests. Add replicas or memory. }

  - interval: 1m
    input_series:
      - { series: 'stepserve_queue_duration_seconds_bucket{model="m", le="0.8192"}', values: 0+90x20 }
      - { series: 'stepserve_queue_duration_seconds_bucket{model="m", le="1.6384"}', values: 0+100x20 }
      - { series: 'stepserve_queue_duration_seconds_bucket{model="m", le="+Inf"}', values: 0+100x20 }
      - { series: 'stepserve_queue_duration_seconds_bucket{model="quick", le="0.8192"}', values: 0+97x20 }
      - { series: 'stepserve_queue_duration_seconds_bucket{model="quick", le="1.6384"}', values: 0+100x20 }
      - { series: 'stepserve_queue_duration_seconds_bucket{model="quick", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - { alertname: StepserveQueueSlow, eval_time: 9m }
      - alertname: StepserveQueueSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: Over 5% of requests to m wait a second or more to begin. Add replicas. }

  - interval: 1m
    input_series:
      - { series: 'stepserve_out_of_memory_total{model="m"}', values: 0+1x20 }
      - { series: 'stepserve_out_of_memory_total{model="once"}', values: 0 9x19 }
      - { series: 'stepserve_preemptions_total{model="m"}', values: 0+1x20 }
      - { series: 'stepserve_preemptions_total{model="once"}', values: 0 9x19 }
      - { series: 'stepserve_sequences_expired_total{model="m"}', values: 0+1x20 }
      - { series: 'stepserve_sequences_expired_total{model="once"}', values: 0 9x19 }
    alert_rule_test:
      - { alertname: StepserveOutOfMemory, eval_time: 14m }
      - alertname: StepserveOutOfMemory
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: "Batches of m keep running out of memory. Lower max_batch, or add memory." }
      - { alertname: StepservePreempting, eval_time: 14m }
      - alertname: StepservePreempting
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: "The KV cache of m keeps filling up. Raise --kv-tokens, or add replicas." }
      - { alertname: StepserveSequencesExpiring, eval_time: 14m }
      - alertname: StepserveSequencesExpiring
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: info, model: m }
            exp_annotations:
              summary: Sequences of m keep expiring. Clients omit sequence_end, or lose their replica.

  - interval: 1m
    input_series:
      - { series: 'stepserve_loads_total{model="m", outcome="ok"}', values: 1x60 }
      - { series: 'stepserve_loads_total{model="m", outcome="invalid_argument"}', values: _x20 1x20 2x20 }
      - { series: 'stepserve_loads_total{model="healthy", outcome="ok"}', values: 1+1x60 }
    alert_rule_test:
      - { alertname: StepserveLoadFailed, eval_time: 10m }
      - alertname: StepserveLoadFailed
        eval_time: 22m
        exp_alerts: &load_failed
          - exp_labels: { severity: warning, model: m }
            exp_annotations:
              summary: A load of m failed, so any older version still serves. The log has the cause.
      - { alertname: StepserveLoadFailed, eval_time: 38m }
      - { alertname: StepserveLoadFailed, eval_time: 45m, exp_alerts: *load_failed }
