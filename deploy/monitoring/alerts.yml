# Prometheus rules for kvtier; see docs/operating/monitoring.md. The routers of one fleet must share a `job`.
# Each router counts its own requests, so those are summed. All report the same workers, so those are taken once.
groups:
  - name: kvtier-hit-rate
    rules:
      # The defaults. For a tenant, or one of its routes, record the same name with `tenant`, or `tenant` and `route`.
      - record: kvtier:hit_rate:floor
        expr: vector(0.5)
      - record: kvtier:hit_rate:max_fall
        expr: vector(0.3)
      - record: kvtier:hit_rate:min_requests
        expr: vector(20)

      # Traffic that has the cache off or read-only is meant to miss.
      - record: tenant_route:kvtier_answered_requests:increase10m
        expr: sum by (job, tenant, route) (increase(kvtier_answered_requests_total{cache_mode="on"}[10m]))
      - record: tenant_route:kvtier_prompt_tokens:rate10m
        expr: sum by (job, tenant, route) (rate(kvtier_prompt_tokens_total{cache_mode="on"}[10m]))
      - record: tenant_route:kvtier_cached_tokens:rate10m
        expr: sum by (job, tenant, route) (rate(kvtier_cached_tokens_total{cache_mode="on"}[10m]))

      # Each threshold for each route: its own, else its tenant's, else the default.
      - record: tenant_route:kvtier_answered_requests:zero
        expr: 0 * tenant_route:kvtier_answered_requests:increase10m
      - record: tenant_route:kvtier_hit_rate:floor
        expr: |
          tenant_route:kvtier_answered_requests:zero
            + on (tenant, route) group_left () max by (tenant, route) (kvtier:hit_rate:floor{route!=""})
          or tenant_route:kvtier_answered_requests:zero
            + on (tenant) group_left () max by (tenant) (kvtier:hit_rate:floor{tenant!="", route=""})
          or tenant_route:kvtier_answered_requests:zero
            + on () group_left () max(kvtier:hit_rate:floor{tenant="", route=""})
      - record: tenant_route:kvtier_hit_rate:max_fall
        expr: |
          tenant_route:kvtier_answered_requests:zero
            + on (tenant, route) group_left () max by (tenant, route) (kvtier:hit_rate:max_fall{route!=""})
          or tenant_route:kvtier_answered_requests:zero
            + on (tenant) group_left () max by (tenant) (kvtier:hit_rate:max_fall{tenant!="", route=""})
          or tenant_route:kvtier_answered_requests:zero
            + on () group_left () max(kvtier:hit_rate:max_fall{tenant="", route=""})
      - record: tenant_route:kvtier_hit_rate:min_requests
        expr: |
          tenant_route:kvtier_answered_requests:zero
            + on (tenant, route) group_left () max by (tenant, route) (kvtier:hit_rate:min_requests{route!=""})
          or tenant_route:kvtier_answered_requests:zero
            + on (tenant) group_left () max by (tenant) (kvtier:hit_rate:min_requests{tenant!="", route=""})
          or tenant_route:kvtier_answered_requests:zero
            + on () group_left () max(kvtier:hit_rate:min_requests{tenant="", route=""})

      # Absent where there is too little traffic to judge.
      - record: tenant_route:kvtier_hit_rate:ratio10m
        expr: |
          tenant_route:kvtier_cached_tokens:rate10m / (tenant_route:kvtier_prompt_tokens:rate10m > 0)
          and tenant_route:kvtier_answered_requests:increase10m >= tenant_route:kvtier_hit_rate:min_requests

      - alert: KvtierHitRateLow
        expr: tenant_route:kvtier_hit_rate:ratio10m < tenant_route:kvtier_hit_rate:floor
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Tenant {{ $labels.tenant }}{{ with $labels.route }}, route {{ . }}{{ end }}:
            the token hit rate is {{ $value | humanizePercentage }}.
          description: See the miss reasons on the dashboard, then run `kvtier admin explain` on a request.

      # Against the hour that ended 15 minutes ago, weighted by tokens.
      - alert: KvtierHitRateFalling
        expr: |
          1 - tenant_route:kvtier_hit_rate:ratio10m / (
            sum_over_time(tenant_route:kvtier_cached_tokens:rate10m[1h] offset 15m)
            / sum_over_time(tenant_route:kvtier_prompt_tokens:rate10m[1h] offset 15m) > 0.05
          ) > tenant_route:kvtier_hit_rate:max_fall
          and count_over_time(tenant_route:kvtier_hit_rate:ratio10m[1h] offset 15m)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Tenant {{ $labels.tenant }}{{ with $labels.route }}, route {{ . }}{{ end }}:
            the token hit rate has lost {{ $value | humanizePercentage }} of its level.
          description: Look for a new prompt version. `kvtier lint` finds what breaks a shared prefix.

  - name: kvtier-fleet
    rules:
      # A full cache always evicts. It is churn when what was evicted is asked for again.
      - alert: KvtierEvictionChurn
        expr: |
          sum by (job, model) (rate(kvtier_miss_tokens_total{reason="evicted"}[15m]))
            / sum by (job, model) (rate(kvtier_prompt_tokens_total{cache_mode!="off"}[15m])) > 0.1
          and sum by (job, model) (increase(kvtier_miss_requests_total{reason="evicted"}[15m])) >= 10
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Model {{ $labels.model }}: {{ $value | humanizePercentage }} of prompt tokens are computed again
            after an eviction.
          description: The working set does not fit. Raise --host-cache or --disk-cache, or add workers.

      - alert: KvtierDiskFailing
        expr: |
          max by (job, worker) (kvtier_tier_failed_ratio{tier="disk"}) > 0
          or max by (job, worker) (increase(kvtier_worker_incidents_total{
            kind=~"disk_crashed|disk_hung|disk_unwritable|environment_damaged|environment_left_out"
          }[15m])) > 0
          or max by (job, worker) (increase(kvtier_worker_incidents_total{kind="record_damaged"}[15m])) > 5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The disk tier of the worker {{ $labels.worker }} has faults.
          description: Answers stay right, but hits are lost. The worker's log names the folder and the fault.

      - alert: KvtierWorkerMissing
        expr: max by (job, address) (kvtier_worker_state{state=~"out|stalled"}) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The worker at {{ $labels.address }} is out or stalled for at least one router.
          description: Run `kvtier admin workers` for the cause.

      # Early, for the worker purges everything after ten minutes of this.
      - alert: KvtierCacheWithheld
        expr: count by (job) (max by (job, worker) (kvtier_worker_cache_withheld) == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} of the workers may have missed a purge. They use no cache, and will soon drop it."
          description: "`kvtier admin status` names the workers that they wait for. Bring those back."

      - alert: KvtierCacheDropped
        expr: max by (job, worker) (increase(kvtier_worker_incidents_total{kind="purges_unknown"}[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The worker {{ $labels.worker }} has dropped its cache, because it may have missed a purge.
          description: It now fills its cache again. Warm it, and renew its pins.

      # A worker that has left DNS has no state. The surplus of a rolling update is too brief to set the level.
      - record: job:kvtier_workers:count
        expr: max by (job) (sum by (job, instance) (kvtier_worker_state) or 0 * kvtier_requests_in_flight)
      - alert: KvtierFewerWorkers
        expr: quantile_over_time(0.5, job:kvtier_workers:count[2h]) - job:kvtier_workers:count >= 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The fleet is {{ $value }} short of its usual number of workers.
          description: If it was scaled down on purpose, this ends within an hour.

      # An index is one router's own, so these keep `instance`.
      - alert: KvtierIndexStale
        expr: kvtier_index_age_seconds > 5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The router {{ $labels.instance }} gets the updates of the worker {{ $labels.worker }} late.
          description: It routes by old knowledge. Check the router's CPU, and the network between the two.

      - alert: KvtierIndexDrifting
        expr: increase(kvtier_index_repairs_total[30m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: The router {{ $labels.instance }} keeps rebuilding its index of the worker at {{ $labels.address }}.
          description: The router's log has the cause of each repair. `kvtier admin verify` compares them now.

  - name: kvtier-service
    rules:
      # A router that is gone has no `up`, so it is remembered for a day. One that never answered is known by its job.
      - record: instance:kvtier_router:known
        expr: group by (job, instance) (max_over_time(kvtier_router_processes[1d]) or up{job=~"(.*/)?kvtier.*"})

      - alert: KvtierRoutersDown
        expr: group by (job) (instance:kvtier_router:known) unless group by (job) (kvtier_router_processes)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No router of {{ $labels.job }} answers Prometheus.
          description: All routers are down, or all refuse the scrape. Until that ends, no other alert can fire.

      - alert: KvtierScrapeFailing
        expr: up == 0 and on (job, instance) instance:kvtier_router:known
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Prometheus cannot scrape the router {{ $labels.instance }}.
          description: Prometheus's page of targets has the cause. A 401 means a missing or wrong metrics token.

      - alert: KvtierNoWorkerServing
        expr: |
          count by (job) (
            kvtier_router_processes unless on (job, instance) kvtier_worker_state{state="serving"} == 1
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Every worker is stalled, draining or out for {{ $value }} of the routers of {{ $labels.job }}.
          description: Those routers serve nothing. Run `kvtier admin workers` for the cause.

      # What callers got wrong is on neither side, so a flood of it can neither raise this nor hide it.
      - alert: KvtierRequestsFailing
        expr: |
          sum by (job, model) (rate(kvtier_requests_total{status=~"unavailable|error"}[5m]))
            / sum by (job, model) (rate(kvtier_requests_total{status=~"ok|unavailable|error"}[5m])) > 0.05
          and sum by (job, model) (increase(kvtier_requests_total{status=~"unavailable|error"}[5m])) >= 5
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ with $labels.model }}Model {{ . }}: {{ $value | humanizePercentage }} of requests fail.
            {{- else }}Requests fail before their model is known.{{ end }}
          description: Run `kvtier admin status`, and read the routers' logs.

      - alert: KvtierRequestsLimited
        expr: |
          sum by (job) (rate(kvtier_requests_total{status="limited"}[5m]))
            / sum by (job) (rate(kvtier_requests_total{status=~"ok|limited"}[5m])) > 0.25
          and sum by (job) (increase(kvtier_requests_total{status="limited"}[5m])) >= 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused for a limit or a full queue."
          description: See which tenants have the status `limited`. If many do, add workers.

      - alert: KvtierTenantsFileBroken
        expr: kvtier_tenants_file_broken == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The router {{ $labels.instance }} cannot load the tenants file.
          description: >-
            It keeps the last good tenants, so revoked keys still work, and no router can start.
            `kvtier admin status` names the fault.

      - alert: KvtierCertificateExpiring
        expr: min by (job, certificate, worker) (kvtier_certificate_expiry_timestamp_seconds) - time() < 21 * 86400
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The certificate --{{ $labels.certificate }} of {{ or $labels.worker "a router" }}
            has {{ $value | humanizeDuration }} left.
          description: Renew it. Routers and workers read the new files without a restart.
      - alert: KvtierCertificateExpiring
        expr: min by (job, certificate, worker) (kvtier_certificate_expiry_timestamp_seconds) - time() < 3 * 86400
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: >-
            The certificate --{{ $labels.certificate }} of {{ or $labels.worker "a router" }}
            has {{ $value | humanizeDuration }} left.
          description: Renew it now. Once it has expired, every new connection fails.
