image:
  # Required. Build deploy/Dockerfile and push it to a registry of yours.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

secret:
  # Required. An existing Secret whose keys are named after the variables that they set: DATABASE_URL,
  # TOOLWAY_ADMIN_TOKEN and TOOLWAY_MASTER_KEY, and if you use them REDIS_URL, TOOLWAY_PREVIOUS_MASTER_KEY,
  # TOOLWAY_EGRESS_PROXY and OTEL_EXPORTER_OTLP_HEADERS.
  name: ""
  # The key with the URL that the migration uses, for when DATABASE_URL leads to a pooler.
  migrationKey: DATABASE_URL

# Variables for every node, such as `TOOLWAY_CORS_ORIGINS: https://app.example.com`. A value may refer to $(POD_NAME),
# $(POD_NAMESPACE) and $(POD_IP).
settings:
  TOOLWAY_SHUTDOWN_SECONDS: 20

# The text of the templates file, in TOML.
templates: ""
# CAs in PEM that outbound requests trust beside the system's.
egressCa: ""

# The family of the pods' first address: IPv4 or IPv6.
ipFamily: IPv4

api:
  # An autoscaler is made where max is greater than min.
  replicas: {min: 2, max: 10}
  autoscaling:
    # Of the CPU request.
    cpuPercent: 70
    # More entries for the autoscaler's `metrics`.
    extraMetrics: []
    # At most one pod goes in this time, and only once the load has been low for as long.
    scaleDownSeconds: 120
  # Sizes and times that differ from `settings`.
  settings:
    # A stopping pod gets new requests until every proxy has heard that it is going.
    TOOLWAY_DRAIN_DELAY_SECONDS: 5
  # `repository` and `tag`, where they differ from `image`.
  image: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    # The caches alone may grow to about 1.2 GiB.
    limits: {memory: 2Gi}
  # The size of /tmp.
  scratchSize: 64Mi
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# As `api`.
worker:
  replicas: {min: 2, max: 10}
  autoscaling:
    cpuPercent: 70
    # Of the memory request. Stdio servers fill a worker's memory long before its CPU. null turns it off.
    memoryPercent: 80
    extraMetrics: []
    # Long, since a worker's sessions are reset when it goes.
    scaleDownSeconds: 900
  settings: {}
  # Name the `stdio` image here if templates need Node or Python.
  image: {}
  # Children count against these, and a worker starts one only if it fits under the memory limit. Without stdio servers,
  # lower the request only together with `memoryPercent: null`, since caches alone can hold more than 1 GiB.
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 4Gi}
  # Every install and scratch folder is in it. TOOLWAY_MAX_CHILDREN_DISK_BYTES defaults to three quarters of it, since a
  # pod that outgrows it is evicted.
  scratchSize: 8Gi
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

migration:
  # Helm's own --timeout, 5 minutes by default, has to be longer.
  deadlineSeconds: 240
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 256Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# For every pod, the migration's included: the CA of Postgres, for one.
extraVolumes: []
extraVolumeMounts: []

service:
  port: 80

ingress:
  enabled: false
  className: ""
  # TOOLWAY_PUBLIC_URL defaults to https:// and this.
  host: ""
  # The Secret with the host's certificate, unless TLS ends before the controller.
  tlsSecret: ""
  # Another controller needs its own way of saying the same.
  annotations:
    # Events have to leave as they happen.
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    # A call can be silent for an hour.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    # Above Toolway's own 8 MiB, so that the refusal is Toolway's.
    nginx.ingress.kubernetes.io/proxy-body-size: 9m

# A second barrier behind the gateway's egress guard. Only this keeps an unguarded template or an operator's command from
# the cluster's other services and the cloud's metadata.
# Each list holds NetworkPolicy peers, and an empty one allows nobody.
networkPolicy:
  enabled: true
  # Who may call the API.
  clients:
    - podSelector: {}
  # Also, where `ingress` is enabled.
  ingressController:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}
  # Who may reach the internal port, which serves /metrics without authentication.
  scrapers: []
  dns:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
      podSelector: {matchLabels: {k8s-app: kube-dns}}
  postgres:
    to: [{podSelector: {}}]
    ports: [5432]
  redis:
    to: [{podSelector: {}}]
    ports: [6379]
  otlp:
    to: []
    ports: [4318]
  # Whether nodes may dial public addresses. Turn it off where all goes through TOOLWAY_EGRESS_PROXY.
  public: true
  # Ranges of yours that look public, such as those of pods with global IPv6 addresses.
  closedRanges: []
  # Whole egress rules, for a proxy and for what TOOLWAY_EGRESS_ALLOW or a tenant's egress_allow opens.
  extraEgress: []

# It needs the Prometheus operator, and Prometheus in networkPolicy.scrapers.
podMonitor:
  enabled: false
  labels: {}
