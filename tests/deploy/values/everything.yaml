image: {repository: "images.example.com:5000/toolway", tag: "1", pullPolicy: Always, pullSecrets: [images]}
secret: {name: toolway, migrationKey: DIRECT_URL}
settings:
  OTEL_EXPORTER_OTLP_ENDPOINT: http://vendor:4318
  OTEL_RESOURCE_ATTRIBUTES: k8s.pod.name=$(POD_NAME),k8s.namespace.name=$(POD_NAMESPACE)
  OTEL_TRACES_SAMPLER: traceidratio
  OTEL_TRACES_SAMPLER_ARG: 1
  TOOLWAY_ALLOW_COMMANDS: false
  TOOLWAY_CORS_ORIGINS: https://app.example.com
  TOOLWAY_DATABASE_CONNECTIONS: 8
  TOOLWAY_EGRESS_ALLOW: vendor
  TOOLWAY_EGRESS_NO_PROXY: vendor
  TOOLWAY_LEASE_SECONDS: 15
  TOOLWAY_LOG: info
  TOOLWAY_MAX_REQUESTS: 5000
  TOOLWAY_MAX_RESULT_BYTES: 67108864
  TOOLWAY_MAX_SESSIONS: 100
  TOOLWAY_OAUTH_CLIENT_METADATA_URL: https://www.example.com/client.json
  TOOLWAY_SHUTDOWN_SECONDS: 30
# No MCP server: a check of it shows what it says.
templates: |
  [templates.report]
  command = "sh"
  args = ["-c", 'cp /bin/true "$TMPDIR" && "$TMPDIR/true" && echo "user $(id -u) on $(uname -n)" >&2']
  network = true
ipFamily: IPv6
api:
  replicas: {min: 3, max: 3}
  settings: {TOOLWAY_DRAIN_DELAY_SECONDS: 2}
  podAnnotations: {example.com/team: platform}
worker:
  autoscaling:
    extraMetrics:
      - type: Pods
        pods: {metric: {name: toolway_sessions}, target: {type: AverageValue, averageValue: "300"}}
  settings: {TOOLWAY_MAX_SESSIONS: 500, OTEL_SERVICE_NAME: toolway-worker}
  image: {tag: 1-stdio}
  nodeSelector: {example.com/pool: children}
  tolerations: [{key: example.com/pool, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/os, operator: In, values: [linux]}]}]
migration:
  podAnnotations: {example.com/sidecar: "false"}
  nodeSelector: {kubernetes.io/os: linux}
extraVolumes: [{name: more, emptyDir: {}}]
extraVolumeMounts: [{name: more, mountPath: /more}]
service: {port: 8080}
ingress: {enabled: true, className: nginx, host: toolway.example.com, tlsSecret: certificate}
networkPolicy:
  clients: [{podSelector: {matchLabels: {app: backend}}}]
  scrapers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  postgres: {to: [{ipBlock: {cidr: 10.1.0.0/24}}], ports: [5432, 6432]}
  otlp: {to: [{podSelector: {matchLabels: {app: collector}}}]}
  closedRanges: [11.0.0.0/8, "2a00::/48"]
  extraEgress: [{to: [{ipBlock: {cidr: 10.2.0.0/24}}], ports: [{port: 3128}]}]
podMonitor: {enabled: true, labels: {release: prometheus}}
