image:
  # Where you pushed the images of deploy/Dockerfile (TAG) and Dockerfile.cuda (TAG-cuda).
  repository: ""
  tag: "" # default: the chart's appVersion
  pullSecrets: []

keys:
  # A Secret with cluster.key, client.key, api-keys and, for gated models, hf-token. With tenants,
  # client.key is not used and api-keys may be left out.
  existingSecret: ""
  # Or their contents, from which the chart makes that Secret.
  cluster: ""
  client: ""
  api: "" # several with commas
  hfToken: ""

# The text of a cluster file: --set-file config=cluster.toml. It needs Helm 3.17 or later.
config: ""

# A Deployment of workers for each. An entry may have any key of `worker` below, and any key of a
# model in a cluster file. One with the name of a model in `config` adds to that model. Helm adds
# yours to this one, so set it to null to be rid of it; models in `config` replace it.
models:
  smol:
    source: HuggingFaceTB/SmolLM2-135M-Instruct # a repo[:quant], or a path under /models
    # name: what requests call it. Default: the key.
    # prefill_workers: how many of its replicas read long prompts, in a Deployment of their own.

# By name, with the keys of a tenant in a cluster file. They add to the tenants in `config`.
tenants: {}

worker:
  replicas: 2 # without autoscaling
  # For each worker; with any, it runs the CUDA image. Where a card is time-sliced in four, 0.25
  # asks for one slice and keeps to a quarter of the card's memory.
  gpus: 0
  gpuResource: nvidia.com/gpu # or such as nvidia.com/gpu.shared and nvidia.com/mig-3g.40gb
  flags: [] # such as --max-seqs=64 or --alias=gpt-4o, with one word in each entry
  chatTemplate: "" # Jinja, instead of the model's own
  # Threads and the KV cache are sized by the limits.
  resources:
    limits: { cpu: "4", memory: 8Gi }
  loadSeconds: 1800 # to download and load
  nodeSelector: {}
  tolerations: []
  autoscaling:
    enabled: false # it needs an external metrics adapter: see docs/kubernetes.md
    minReplicas: 2
    maxReplicas: 8
    queuedPerWorker: 4

router:
  replicas: 2
  flags: []
  resources:
    requests: { cpu: "1", memory: 1Gi }

frontend:
  replicas: 2
  flags: []
  env: [] # such as OTEL_EXPORTER_OTLP_ENDPOINT
  drainSeconds: 120
  serviceType: ClusterIP
  resources:
    requests: { cpu: 500m, memory: 256Mi }

ports:
  http: 8000
  clients: 30400
  workers: 30500
  probe: 9400

modelCache:
  existingClaim: ""
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteMany # ReadWriteOnce will do if all workers are on one node

networkPolicy:
  enabled: true
  http: [] # peers that may reach the frontends; empty for anybody
  clients: [] # peers, besides the frontends, that may use RouterClient
  metrics: # peers that may read the routers' metrics
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }

monitoring:
  serviceMonitor: false # it needs the Prometheus operator
  alerts: false # a PrometheusRule with the rules of alerts.yaml
  disabledAlerts: [] # by name
  labels: {} # by which your Prometheus selects those two
  dashboard: false # a ConfigMap for Grafana's sidecar
