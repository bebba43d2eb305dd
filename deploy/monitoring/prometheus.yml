# For `kvtier up` on the same machine: prometheus --config.file deploy/monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 30s
rule_files: [alerts.yml, thresholds.yml]
scrape_configs:
  - job_name: kvtier
    # With tenants, give the path of --metrics-token-file, or of secrets/metrics-token in the data folder:
    # authorization: {credentials_file: /etc/kvtier/metrics-token}
    static_configs:
      - targets: ["127.0.0.1:8080"]  # every router, and not a load balancer before them
