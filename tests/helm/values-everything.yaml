model: acme/base-1.5
revision: "1234567"
adapters: {sql: acme/sql}
chatTemplate: |
  {% for message in messages %}{{ message.content }}{% endfor %}
responseTemplate: '{"start_anchor": "assistant", "fields": {"content": {}}}'
image: {repository: "registry.example:5000/kvtier", tag: "1.10", pullSecrets: [pull]}
worker:
  runtimeClassName: nvidia
  hubTokenSecret: hub
  nodeSelector: {pool: gpu}
  tolerations: [{key: spot, operator: Exists}]
  topologySpreadConstraints: [{maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule}]
  env: [{name: HOME, value: /tmp/home}]
  podLabels: {team: search}
  podAnnotations: {note: "yes"}
  maxUnavailable: 25%
  autoscaling: {enabled: true, queueSeconds: 0.5, prometheusUrl: "http://prometheus.example:9090"}
groups:
  canary:
    revision: next
    replicas: 1
    autoscaling: {enabled: false}
    disk: {type: ephemeral}
  big:
    model: acme/big
    engine: vllm
    gpus: 4
    disk: {type: ephemeral, storageClass: nvme}
    modelCache: {existingClaim: models}
router:
  settings: {otlp_endpoint: "http://collector.example:4318", cache_percent: 12.5}
tls: {routerSecret: router-tls, workerSecret: worker-tls}
service: {type: LoadBalancer, annotations: {internal: "true"}}
ingress:
  http: {enabled: true, host: llm.example, className: traefik, tlsSecret: public-tls}
  grpc: {enabled: true, host: "*.grpc.example", annotations: {backend-protocol: GRPCS}}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: search}}}]
monitoring: {serviceMonitor: true, alerts: true, dashboard: true, labels: {release: prometheus}}
