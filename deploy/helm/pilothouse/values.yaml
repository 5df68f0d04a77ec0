image:
  # Required. Build deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: the text of pilothouse.toml, as in `--set-file config=pilothouse.toml`. The chart adds [cluster] and [tls].
config: ""
# Files to put beside it, such as Python tools: name -> text.
files: {}

# The chart makes no Secret. Each entry is a key of the Secret `name`, or of another if it has a `name` of its own.
secrets:
  name: pilothouse
  databaseUrl: { key: database-url }
  natsUrl: { key: nats-url }
  apiKey: { key: api-key }
  serviceKey: { key: service-key }
  # In place of serviceKey: an entry for each of session, runner and tools. It goes with [access.services].
  serviceKeys: {}
  # Files for a NATS that requires them, each an entry like those above: `credentials` (a .creds file) or `nkey` (a
  # seed), and for TLS `ca`, `cert` and `key`.
  natsFiles: {}

# What every pod gets. A service's table, and `migration`, may repeat any of these keys: maps are merged, and
# anything else is replaced, except that `env`, `volumes` and `volumeMounts` are added.
pods:
  env: []
  volumes: []
  volumeMounts: []
  annotations: {}
  labels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  # One that exists already. Its token is never mounted.
  serviceAccountName: ""
  hostUsers: true
  # The most that /tmp and the data folder may each hold.
  scratchSize: 1Gi
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: { drop: [ALL] }

session:
  replicas: 2
  resources:
    requests: { cpu: 500m, memory: 256Mi }
    limits: { memory: 1Gi }

runner:
  replicas: 2
  resources:
    requests: { cpu: 500m, memory: 256Mi }
    limits: { memory: 1Gi }

tools:
  replicas: 2
  resources:
    requests: { cpu: 250m, memory: 256Mi }
    limits: { memory: 2Gi }

judge:
  # Used only without autoscaling.
  replicas: 2
  autoscaling:
    enabled: true
    minReplicas: 2
    maxReplicas: 8
    # Percent of the requested CPU.
    targetCPU: 70
  resources:
    # The reader takes over 1 GB of it.
    requests: { cpu: 500m, memory: 1536Mi }
    limits: { memory: 3Gi }

migration:
  enabled: true
  deadlineSeconds: 600
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { memory: 1Gi }

# All tools replicas share it. Uninstalling keeps it.
workspace:
  existingClaim: ""
  storageClass: ""
  # Any other mode needs tools.replicas = 1.
  accessMode: ReadWriteMany
  size: 10Gi

# The Service for clients.
service:
  type: ClusterIP
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

tls:
  # A Secret with tls.crt, tls.key and ca.crt. Empty means no TLS.
  secretName: ""
  mutual: false
  # The name in the certificate. Empty means that of the Service for clients, NAME.NAMESPACE.svc.
  serverName: ""

metrics:
  # The prometheus.io/* annotations.
  annotations: true
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}

# A Gateway API route to the HTTP API and the console.
httpRoute:
  enabled: false
  # Required: your Gateways, such as [{ name: public, namespace: gateways, sectionName: https }].
  parentRefs: []
  # Empty means those of the Gateway's listener.
  hostnames: []
  annotations: {}
  # For a whole request, and so for a whole event stream. 0s is no limit. Empty leaves it to the Gateway.
  timeout: 0s
  # Required with tls.secretName: a ConfigMap with that certificate's ca.crt, which the Gateway then trusts.
  caConfigMap: ""

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  # Added to those that make ingress-nginx pass event streams on, and win over them.
  annotations: {}

networkPolicy:
  enabled: true
  # Who may call the session service and the judge, as NetworkPolicy peers. Add your Gateway or ingress controller.
  clients:
    - podSelector:
        matchLabels: { pilothouse/client: "true" }
  # Who may reach each service's HTTP port, for /metrics.
  scrapers: []
  # What each may reach besides DNS and the other services, as NetworkPolicy egress rules.
  egress:
    # The session service, the judge and the migration.
    database:
      - ports: [{ port: 5432 }]
    # The session service and the judge.
    nats:
      - ports: [{ port: 4222 }]
    # All four, as for a trace collector.
    all: []
    # An OIDC issuer, for these two.
    session: []
    judge: []
    # Model providers.
    runner:
      - ports: [{ port: 443 }]
    tools: []
