# docs/operating/kubernetes.md explains these. An unknown key is refused.

# A hub name, or the absolute path of a folder from `worker.volumeMounts`. Its workers are the group `main`.
model: ""
# A commit of the hub model. Without one, workers that start at different times can load different weights.
revision: ""
# The name that clients ask for. Default: `model`.
servedModelName: ""
# LoRA adapters, as NAME: hub name or folder.
adapters: {}
# The text of a Jinja template, to replace the model's. Give a file with --set-file chatTemplate=FILE.
chatTemplate: ""
# The same for the response template, as JSON text. It says how to find thoughts and tool calls in answers.
responseTemplate: ""
# kvtier or vllm.
engine: kvtier

# More groups of workers, as NAME: what differs from the values above and from `worker`.
# A group with a `model` of its own inherits no `revision`, `servedModelName`, `adapters` or templates.
groups: {}

# Pods run REPOSITORY:TAG-cuda or -vllm. Routers and workers without a GPU run REPOSITORY:TAG-cpu.
# Build them from deploy/Dockerfile.
image:
  repository: kvtier
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

worker:
  replicas: 2
  # For each worker: 0 for CPU, 1, or more with vLLM.
  gpus: 1
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # Budgets for each worker, like 512Mi or 2TB. 0 turns the host or the disk tier off.
  deviceCache: auto
  # auto is twice the device pool, as far as the memory limit allows. Without a limit it is 16Gi.
  hostCache: auto
  # auto is what `disk.size` has beside the model cache, less 5% for the file system.
  diskCache: auto
  # The host pool counts against the memory limit. For an 80 GB card, raise that to about 140Gi.
  resources:
    requests:
      cpu: 2
    limits:
      memory: 24Gi
  # Each worker's volume, for its disk tier and its model cache.
  disk:
    # persistent (a claim) and hostPath outlive the pod. ephemeral goes with it.
    type: persistent
    size: 150Gi
    # Best a local NVMe class. Default: the cluster's, or for ephemeral an emptyDir.
    storageClass: ""
    # For hostPath: a folder that exists on each node, and that the pods' user can write.
    hostPath: ""
  modelCache:
    # The room on that volume for downloaded models.
    size: 40Gi
    # Or a ReadWriteMany claim, which all workers share.
    existingClaim: ""
  # A Secret whose key `token` is a Hugging Face token.
  hubTokenSecret: ""
  # How long the download and the load may take before the worker is restarted.
  startupSeconds: 1800
  # Workers of a group that node drains may take at once.
  maxUnavailable: 1
  # From `replicas` up, by the mean time that requests queue. Needs KEDA and `monitoring.serviceMonitor`.
  autoscaling:
    enabled: false
    maxReplicas: 8
    queueSeconds: 1
    prometheusUrl: ""
  # Other settings of `kvtier worker`, such as dtype: bfloat16.
  settings: {}
  # Arguments for vLLM. The chart adds --tensor-parallel-size: `gpus`, divided by any pipeline stages.
  vllmArgs: []
  # A whole image reference, in place of the one from `image`.
  image: ""
  # As in a pod. By default workers tolerate the taint `gpuResource`, and prefer different nodes.
  env: []
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  affinity: {}
  tolerations: []
  topologySpreadConstraints: []
  priorityClassName: ""
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}

router:
  replicas: 2
  # In each router. A process uses one core at most.
  processes: 1
  # Unless given here, each process adds 1 cpu and 1Gi to the requests, and 4Gi to the memory limit.
  resources:
    requests: {}
    limits: {}
  # How long a stopping router may go on with its answers.
  drainSeconds: 30
  # Other settings of `kvtier router`, such as otlp_endpoint.
  settings: {}
  # The rest is as for `worker`.
  image: ""
  env: []
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  affinity: {}
  tolerations: []
  topologySpreadConstraints: []
  priorityClassName: ""
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}

# Without these Secrets, the first install makes them. Wherever `helm template` renders, as in Argo CD, give both,
# and `tls.workerSecret` and `diskEncryption.keySecret` too.
auth:
  # Its keys: salt-secret, worker-token, admin-token, admin-read-token and metrics-token.
  credentialsSecret: ""
  # Its keys: tenants.yaml, and for `helm test` api-key.
  tenantsSecret: ""
  # No tenants and no API keys: whoever reaches a router is served.
  allowOpenAccess: false
  # Leave out the ValidatingAdmissionPolicy that refuses a stale tenants Secret. Installing it needs cluster-wide rights.
  skipAdmissionPolicy: false

tls:
  # Between clients and routers. Its keys: tls.crt, tls.key, and for `kvtier admin` and Prometheus ca.crt.
  routerSecret: ""
  # Mutual TLS among routers and workers. Turn it off only where a service mesh does the same.
  mutual: true
  # For that. Its keys: tls.crt, tls.key and ca.crt. Default: the chart makes a certificate, and upgrades renew it.
  workerSecret: ""

# Of the workers' disk tiers.
diskEncryption:
  enabled: true
  # Its key disk-key has one secret a line: the first encrypts, and the others only decrypt. Default: made once.
  keySecret: ""

# The routers' Service.
service:
  type: ClusterIP
  annotations: {}

# These publish inference only, and neither the admin service nor /metrics.
ingress:
  http:
    enabled: false
    host: ""
    className: ""
    tlsSecret: ""
    annotations: {}
  grpc:
    enabled: false
    host: ""
    className: ""
    tlsSecret: ""
    annotations: {}

# Only this release's routers and workers reach its workers.
networkPolicy:
  enabled: true
  # Who reaches the routers, as in a NetworkPolicy's `from`. Include Prometheus and the ingress. Default: anyone.
  clients: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # For all three, such as the label by which your Prometheus selects them.
  labels: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
