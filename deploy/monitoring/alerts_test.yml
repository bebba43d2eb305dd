# promtool test rules deploy/monitoring/alerts_test.yml
# A sample a minute. Each test lists every alert that fires, so all other series must stay quiet.
rule_files: [alerts.yml, thresholds.yml]
evaluation_interval: 1m
group_eval_order: [kvtier-thresholds, kvtier-hit-rate, kvtier-fleet, kvtier-service]
tests:
  - name: a hit rate under the floor
    interval: 1m
    input_series:
      - series: kvtier_answered_requests_total{tenant="a", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="a", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="a", cache_mode="on", tier="host"}
        values: 0+400x180
      - series: kvtier_answered_requests_total{tenant="a", route="chat", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="a", route="chat", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="a", route="chat", cache_mode="on", tier="host"}
        values: 0+600x180
      # Too little traffic.
      - series: kvtier_answered_requests_total{tenant="a", route="rare", cache_mode="on"}
        values: 0+1x180
      - series: kvtier_prompt_tokens_total{tenant="a", route="rare", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="a", route="rare", cache_mode="on", tier="host"}
        values: 0x180
      # A rollout's control group.
      - series: kvtier_answered_requests_total{tenant="a", route="chat", cache_mode="off"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="a", route="chat", cache_mode="off"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="a", route="chat", cache_mode="off", tier="host"}
        values: 0x180
      # One router sees 30% and the other 90%.
      - series: kvtier_answered_requests_total{tenant="b", route="chat", cache_mode="on", instance="1"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="b", route="chat", cache_mode="on", instance="1"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="b", route="chat", cache_mode="on", instance="1", tier="host"}
        values: 0+300x180
      - series: kvtier_answered_requests_total{tenant="b", route="chat", cache_mode="on", instance="2"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="b", route="chat", cache_mode="on", instance="2"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="b", route="chat", cache_mode="on", instance="2", tier="host"}
        values: 0+900x180
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierHitRateLow", alertstate="firing", severity="warning", tenant="a"}'
            value: 1
    alert_rule_test:
      - alertname: KvtierHitRateLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a}
            exp_annotations:
              summary: "Tenant a: the token hit rate is 40%."
              description: See the miss reasons on the dashboard, then run `kvtier admin explain` on a request.

  - name: a route's threshold wins over its tenant's, and that over the default
    interval: 1m
    input_series:
      - series: kvtier_answered_requests_total{tenant="example", route="chat", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="example", route="chat", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="example", route="chat", cache_mode="on", tier="host"}
        values: 0+600x180
      - series: kvtier_answered_requests_total{tenant="example", route="translate", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="example", route="translate", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="example", route="translate", cache_mode="on", tier="host"}
        values: 0+900x70 63000x110
      - series: kvtier_answered_requests_total{tenant="example", route="reports", cache_mode="on"}
        values: 0+1x180
      - series: kvtier_prompt_tokens_total{tenant="example", route="reports", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="example", route="reports", cache_mode="on", tier="host"}
        values: 0x180
      - series: kvtier_answered_requests_total{tenant="other", route="chat", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="other", route="chat", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="other", route="chat", cache_mode="on", tier="host"}
        values: 0+600x180
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 100m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierHitRateLow", alertstate="firing", severity="warning", tenant="example", route="chat"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierHitRateLow", alertstate="firing", severity="warning", tenant="example", route="reports"}'
            value: 1

  - name: a hit rate that falls
    interval: 1m
    input_series:
      # From 90% to 55%, which is still above the floor.
      - series: kvtier_answered_requests_total{tenant="a", route="chat", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="a", route="chat", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="a", route="chat", cache_mode="on", tier="host"}
        values: 0+900x90 81550+550x90
      # From 90% to 75%.
      - series: kvtier_answered_requests_total{tenant="a", route="search", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="a", route="search", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="a", route="search", cache_mode="on", tier="host"}
        values: 0+900x90 81750+750x90
      # Half the traffic, at the same rate.
      - series: kvtier_answered_requests_total{tenant="a", route="mail", cache_mode="on"}
        values: 0+10x180
      - series: kvtier_prompt_tokens_total{tenant="a", route="mail", cache_mode="on"}
        values: 0+1000x90 90500+500x90
      - series: kvtier_cached_tokens_total{tenant="a", route="mail", cache_mode="on", tier="host"}
        values: 0+900x90 81450+450x90
      # Its earlier rate came from too few requests.
      - series: kvtier_answered_requests_total{tenant="a", route="new", cache_mode="on"}
        values: 0+1x90 100+10x90
      - series: kvtier_prompt_tokens_total{tenant="a", route="new", cache_mode="on"}
        values: 0+1000x180
      - series: kvtier_cached_tokens_total{tenant="a", route="new", cache_mode="on", tier="host"}
        values: 0+900x90 81550+550x90
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 89m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 106m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierHitRateFalling", alertstate="firing", severity="warning", tenant="a", route="chat"}'
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 175m
        exp_samples: []

  - name: evicted blocks that are asked for again
    interval: 1m
    input_series:
      - series: kvtier_prompt_tokens_total{model="churning", cache_mode="on"}
        values: 0+1000x60
      - series: kvtier_miss_tokens_total{model="churning", reason="evicted"}
        values: 0+200x60
      - series: kvtier_miss_requests_total{model="churning", reason="evicted"}
        values: 0+2x60
      - series: kvtier_prompt_tokens_total{model="calm", cache_mode="on"}
        values: 0+1000x60
      - series: kvtier_miss_tokens_total{model="calm", reason="evicted"}
        values: 0+50x60
      - series: kvtier_miss_requests_total{model="calm", reason="evicted"}
        values: 0+2x60
      - series: kvtier_prompt_tokens_total{model="quiet", cache_mode="on"}
        values: 0+1000x60
      - series: kvtier_miss_tokens_total{model="quiet", reason="evicted"}
        values: 0+200x60
      - series: kvtier_miss_requests_total{model="quiet", reason="evicted"}
        values: 0+0.2x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 40m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierEvictionChurn", alertstate="firing", severity="warning", model="churning"}'
            value: 1

  - name: a failing disk, seen by two routers
    interval: 1m
    input_series:
      - series: kvtier_tier_failed_ratio{instance="1", worker="half", tier="disk"}
        values: 0x10 0.5x50
      - series: kvtier_tier_failed_ratio{instance="2", worker="half", tier="disk"}
        values: 0x10 0.5x50
      - series: kvtier_worker_incidents_total{instance="1", worker="hung", kind="disk_hung"}
        values: 0x10 1x50
      - series: kvtier_worker_incidents_total{instance="1", worker="rotting", kind="record_damaged"}
        values: 0x10 0+3x10
      # Four damaged records are not eight, and a slow disk is not a failing one.
      - series: kvtier_worker_incidents_total{instance="1", worker="well", kind="record_damaged"}
        values: 0x10 4x50
      - series: kvtier_worker_incidents_total{instance="2", worker="well", kind="record_damaged"}
        values: 0x10 4x50
      - series: kvtier_worker_incidents_total{instance="1", worker="well", kind="write_skipped_slow"}
        values: 0+100x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 18m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierDiskFailing", alertstate="firing", severity="warning", worker="half"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierDiskFailing", alertstate="firing", severity="warning", worker="hung"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierDiskFailing", alertstate="firing", severity="warning", worker="rotting"}'
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 50m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierDiskFailing", alertstate="firing", severity="warning", worker="half"}'
            value: 1

  - name: a worker that stays out
    interval: 1m
    input_series:
      - series: kvtier_worker_state{instance="1", address="gone:1", state="out"}
        values: 0x10 1x20
      - series: kvtier_worker_state{instance="2", address="gone:1", state="out"}
        values: 0x10 1x20
      - series: kvtier_worker_state{instance="1", address="hung:1", state="stalled"}
        values: 0x10 1x20
      - series: kvtier_worker_state{instance="1", address="restarted:1", state="out"}
        values: 0x10 1x2 0x17
      - series: kvtier_worker_state{instance="1", address="drained:1", state="draining"}
        values: 1x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierWorkerMissing", alertstate="firing", severity="critical", address="gone:1"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierWorkerMissing", alertstate="firing", severity="critical", address="hung:1"}'
            value: 1

  - name: a worker that leaves DNS
    interval: 1m
    input_series:
      - series: kvtier_worker_state{job="shrunk", instance="1", address="a:1", state="serving"}
        values: 1x240
      - series: kvtier_worker_state{job="shrunk", instance="1", address="b:1", state="serving"}
        values: 1x120 stale
      - series: kvtier_worker_state{job="emptied", instance="1", address="a:1", state="serving"}
        values: 1x120 stale
      - series: kvtier_requests_in_flight{job="emptied", instance="1"}
        values: 0x240
      # A rolling update, and a router that goes.
      - series: kvtier_worker_state{job="rolled", instance="1", address="old:1", state="serving"}
        values: 1x120 stale
      - series: kvtier_worker_state{job="rolled", instance="1", address="new:1", state="serving"}
        values: _x115 1x125
      - series: kvtier_worker_state{job="rolled", instance="2", address="old:1", state="serving"}
        values: 1x100 stale
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 125m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 140m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierFewerWorkers", alertstate="firing", severity="warning", job="shrunk"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierFewerWorkers", alertstate="firing", severity="warning", job="emptied"}'
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 200m
        exp_samples: []

  - name: a worker that withholds its cache, and then drops it
    interval: 1m
    input_series:
      - series: kvtier_worker_cache_withheld{job="waiting", worker="a"}
        values: 0x9 1x10 0x10
      - series: kvtier_worker_incidents_total{job="waiting", worker="a", kind="purges_unknown"}
        values: 0x20 1x9
      - series: kvtier_worker_cache_withheld{job="restarted", worker="a"}
        values: 0x11 1 0x18
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierCacheWithheld", alertstate="firing", severity="critical", job="waiting"}'
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierCacheDropped", alertstate="firing", severity="warning", job="waiting", worker="a"}'
            value: 1

  - name: a stale index
    interval: 1m
    input_series:
      - series: kvtier_index_age_seconds{instance="1", worker="late"}
        values: 0.5x10 8x20
      - series: kvtier_index_age_seconds{instance="1", worker="once"}
        values: 0.5x10 8 0.5x19
      - series: kvtier_index_repairs_total{instance="1", address="drifting:1"}
        values: 0x10 1+1x20
      - series: kvtier_index_repairs_total{instance="1", address="once:1"}
        values: 0x10 1x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="KvtierIndexStale", alertstate="firing", severity="warning", instance="1", worker="late"}'
            value: 1
          - labels: 'ALERTS{alertname="KvtierIndexDrifting", alertstate="firing", severity="warning", instance="1", address="drifting:1"}'
            value: 1
