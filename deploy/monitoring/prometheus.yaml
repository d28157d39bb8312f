# What to add to Prometheus's configuration. Its service account must be able to list and watch pods.
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: stepserve
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      # By the port's name, since a sidecar's pod has the labels of its application.
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: stepserve-stats
        action: keep
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Succeeded|Failed
        action: drop
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
