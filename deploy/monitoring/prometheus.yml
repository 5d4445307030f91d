# For a Prometheus outside Kubernetes. List your own targets, and keep the jobs' names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - rules.yaml
scrape_configs:
  - job_name: trtllm-sidecar
    static_configs:
      # Each sidecar's DYN_SYSTEM_PORT. The namespace is any name for one fleet.
      - targets: ["127.0.0.1:8081"]
        labels: {namespace: llm}
    relabel_configs:
      # The dashboard tells workers apart by this label.
      - {source_labels: [__address__], target_label: pod}
  - job_name: trtllm-frontend
    static_configs:
      - targets: ["127.0.0.1:8000"]
        labels: {namespace: llm}
