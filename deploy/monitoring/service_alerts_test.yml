# promtool test rules deploy/monitoring/service_alerts_test.yml
# The group kvtier-service, in the manner of alerts_test.yml.
rule_files: [alerts.yml]
evaluation_interval: 1m
group_eval_order: [kvtier-hit-rate, kvtier-fleet, kvtier-service]
tests:
  - name: routers that are down, gone, or refuse the scrape
    interval: 1m
    input_series:
      - series: up{job="down", instance="1"}
        values: 1x10 0x80
      - series: kvtier_router_processes{job="down", instance="1"}
        values: 1x10 stale
      - series: kvtier_worker_state{job="down", instance="1", address="a:1", state="serving"}
        values: 1x10 stale
      # Every pod is deleted, so there is no target.
      - series: up{job="gone", instance="1"}
        values: 1x10 stale
      - series: kvtier_router_processes{job="gone", instance="1"}
        values: 1x10 stale
      - series: kvtier_worker_state{job="gone", instance="1", address="a:1", state="serving"}
        values: 1x10 stale
      # The metrics token was wrong from the start.
      - series: up{job="prod/kvtier", instance="1"}
        values: 0x90
      # One router is replaced by another.
      - series: up{job="rolled", instance="1"}
        values: 1x10 0 stale
      - series: kvtier_router_processes{job="rolled", instance="1"}
        values: 1x10 stale
      - series: kvtier_worker_state{job="rolled", instance="1", address="a:1", state="serving"}
        values: 1x10 stale
      - series: up{job="rolled", instance="2"}
        values: _x10 1x80
      - series: kvtier_router_processes{job="rolled", instance="2"}
        values: _x10 1x80
      - series: kvtier_worker_state{job="rolled", instance="2", address="a:1", state="serving"}
        values: _x10 1x80
      - series: up{job="postgres", instance="1"}
        values: 0x90
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierRoutersDown", alertstate="firing", severity="critical", job="down"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierRoutersDown", alertstate="firing", severity="critical", job="gone"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierRoutersDown", alertstate="firing", severity="critical", job="prod/kvtier"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierScrapeFailing", alertstate="firing", severity="warning", job="down", instance="1"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierScrapeFailing", alertstate="firing", severity="warning", job="prod/kvtier", instance="1"}'
            value: 1

  - name: every worker is stalled, or there is none
    interval: 1m
    input_series:
      - series: kvtier_router_processes{job="stalled", instance="1"}
        values: 1x20
      - series: kvtier_worker_state{job="stalled", instance="1", address="a:1", state="serving"}
        values: 1x10 0x10
      - series: kvtier_worker_state{job="stalled", instance="1", address="a:1", state="stalled"}
        values: 0x10 1x10
      - series: kvtier_router_processes{job="empty", instance="1"}
        values: _x10 1x10
      - series: kvtier_router_processes{job="half", instance="1"}
        values: 1x20
      - series: kvtier_worker_state{job="half", instance="1", address="a:1", state="serving"}
        values: 1x10 0x10
      - series: kvtier_worker_state{job="half", instance="1", address="b:1", state="serving"}
        values: 1x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierNoWorkerServing", alertstate="firing", severity="critical", job="stalled"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierNoWorkerServing", alertstate="firing", severity="critical", job="empty"}'
            value: 1

  - name: failed requests
    interval: 1m
    input_series:
      - series: kvtier_requests_total{model="failing", status="ok"}
        values: 0+90x30
      - series: kvtier_requests_total{model="failing", status="unavailable"}
        values: 0+5x30
      - series: kvtier_requests_total{model="failing", status="error"}
        values: 0+5x30
      - series: kvtier_requests_total{model="failing", status="invalid"}
        values: 0+1000x30
      - series: kvtier_requests_total{model="sound", status="ok"}
        values: 0+990x30
      - series: kvtier_requests_total{model="sound", status="error"}
        values: 0+10x30
      - series: kvtier_requests_total{model="sound", status="invalid"}
        values: 0+1000x30
      # Too few to judge.
      - series: kvtier_requests_total{model="rare", status="error"}
        values: 0+0.5x30
      - series: kvtier_requests_total{status="unavailable"}
        values: 0+10x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierRequestsFailing", alertstate="firing", severity="critical", model="failing"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierRequestsFailing", alertstate="firing", severity="critical"}'
            value: 1
    alert_rule_test:
      - alertname: KvtierRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: failing}
            exp_annotations:
              summary: "Model failing: 10% of requests fail."
              description: Run `kvtier admin status`, and read the routers' logs.
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Requests fail before their model is known.
              description: Run `kvtier admin status`, and read the routers' logs.

  - name: requests that are refused for a limit
    interval: 1m
    input_series:
      - series: kvtier_requests_total{job="full", status="ok"}
        values: 0+60x30
      - series: kvtier_requests_total{job="full", status="limited"}
        values: 0+40x30
      - series: kvtier_requests_total{job="busy", status="ok"}
        values: 0+90x30
      - series: kvtier_requests_total{job="busy", status="limited"}
        values: 0+10x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierRequestsLimited", alertstate="firing", severity="warning", job="full"}'
            value: 1

  - name: a broken tenants file
    interval: 1m
    input_series:
      - series: kvtier_tenants_file_broken{instance="1"}
        values: 0x10 1x10
      - series: kvtier_tenants_file_broken{instance="mended"}
        values: 0x10 1 0x9
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierTenantsFileBroken", alertstate="firing", severity="critical", instance="1"}'
            value: 1

  - name: certificates near their end
    interval: 1m
    input_series:
      # The clock starts at 0. These end after 20 days, after 2, and after 60.
      - series: kvtier_certificate_expiry_timestamp_seconds{instance="1", certificate="tls-cert"}
        values: 1728000x30
      - series: kvtier_certificate_expiry_timestamp_seconds{instance="1", certificate="worker-tls-cert", worker="w"}
        values: 172800x30
      - series: kvtier_certificate_expiry_timestamp_seconds{instance="1", certificate="worker-tls-ca"}
        values: 5184000x30
      # Renewed.
      - series: kvtier_certificate_expiry_timestamp_seconds{instance="1", certificate="worker-tls-cert"}
        values: 172800x10 5184000x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierCertificateExpiring", alertstate="firing", severity="warning", certificate="tls-cert"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierCertificateExpiring", alertstate="firing", severity="warning", certificate="worker-tls-cert", worker="w"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierCertificateExpiring", alertstate="firing", severity="critical", certificate="worker-tls-cert", worker="w"}'
            value: 1
