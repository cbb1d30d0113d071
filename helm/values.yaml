# docs/how-to/deploy-on-kubernetes.md walks through an installation.

# Your image: the one from the Dockerfile, with your steps added.
image:
  repository: chordal
  tag: ""  # The chart's appVersion if empty.
  digest: ""  # sha256:..., to pin the image whatever becomes of its tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# An existing Secret, called RELEASE-chordal if no name is given. The chart never holds a secret's value.
secret:
  name: ""
  redisPasswordKey: redis-password
  sentinelPasswordKey: ""  # For external Sentinels that have a password.
  flowerAuthKey: flower-auth  # user:password

# Chordal's settings, by their names in docs/reference/settings.md. Give `webhook` through `envFrom`, as it is a secret.
settings:
  namespace: default
  lease: 15
  durability: strict
  log_format: json

# For every Chordal container: the store's credentials, for example.
env: []
envFrom: []
# Likewise: the files that `settings.policy` and `settings.trusted_keys` name, for example.
volumes: []
volumeMounts: []

labels: {}  # For every object and every pod.
podLabels: {}
podAnnotations: {}

# Where every pod runs. Each of `workers.defaults`, a queue, `reconciler`, `flower`, `backup` and `redis.bundled`
# may override these, and may also have `podLabels`, `podAnnotations`, `initContainers`, `sidecars` and `resources`.
# A container's memory limit is its memory request, unless you give one.
pods:
  priorityClassName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  # A constraint with no labelSelector spreads each part's own pods.
  topologySpreadConstraints:
    - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}

workers:
  # One Deployment for each queue. An entry overrides any of `defaults`; `default: null` removes that queue.
  # `queue` gives the real name where that cannot be part of a Kubernetes name.
  queues:
    default: {}
  defaults:
    image: ""  # A full reference, for a queue with an image of its own.
    steps: [steps]
    concurrency: 4
    asyncSlots: 100  # How many async or threaded steps each of those processes holds at once.
    args: []  # Further options of `chordal worker`.
    minReplicas: 0
    maxReplicas: 10
    replicas: 1  # Used only without KEDA.
    # Set it above your longest step. A step that is cut off has to be reconciled.
    terminationGracePeriodSeconds: 300
    # Your steps' credentials. No other component gets them.
    env: []
    envFrom: []
    volumes: []
    volumeMounts: []
    resources:
      requests: {cpu: 250m, memory: 2Gi}

keda:
  enabled: true
  namespace: keda  # Where KEDA's operator runs, for the network policy.
  pollingInterval: 5
  cooldownPeriod: 120

reconciler:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 512Mi}

# Prometheus metrics from the reconciler, with no login. Let the scraper in with `networkPolicy.metricsFrom`.
metrics:
  enabled: false
  serviceMonitor:  # For the Prometheus Operator.
    enabled: false
    interval: 30s
    labels: {}

flower:
  enabled: true
  replicas: 1
  args: []  # Further options of `chordal flower`.
  # Such as {ana: admin, bo: approver}. With none, every login is an admin. With any, the others are viewers.
  roles: {}
  resources:
    requests: {cpu: 50m, memory: 1Gi}
  # With a host, an Ingress serves Flower there over TLS. Let its controller in with `networkPolicy.flowerFrom`.
  ingress:
    host: ""
    path: /  # Flower serves everything under it, also when there is no Ingress.
    className: ""
    tlsSecret: ""  # If empty, the controller's own certificate.
    annotations: {}

# With a URL, a job runs `chordal backup`. It may also be the path of a volume that you mount here.
backup:
  url: ""  # Such as s3://another-bucket/chordal.
  schedule: "17 * * * *"
  timeZone: Etc/UTC
  keep: 48
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 100m, memory: 512Mi}

redis:
  bundled:
    image: redis:8.8.0-alpine
    # With 3, each pod has a node of its own and a Sentinel, and the fleet survives the loss of any one.
    replicas: 1
    # Keep it to half of the memory request: rewriting the log can double what Redis uses.
    maxmemory: 1gb
    size: 8Gi
    storageClass: ""
    resources:
      requests: {cpu: 250m, memory: 2Gi}
    sentinelResources:
      requests: {cpu: 20m, memory: 64Mi}
  # With a host, that server is used and none is bundled.
  external:
    host: ""  # For Sentinels or a cluster, several hosts separated by commas.
    port: 0  # If 0, it is 6379, or 26379 for Sentinels.
    sentinelMaster: ""  # If the hosts are Sentinels, their name for the primary.
    cluster: false
    database: 0
    username: ""
    tls: true  # The certificate and the host name are always checked.
    caSecret: ""  # A Secret with the key ca.crt, for a private authority.

store:
  url: ""  # An fsspec URL such as s3://bucket/chordal. If empty, a ReadWriteMany volume.
  # The volume needs hard links. Azure Files has them over NFS, and not over SMB.
  existingClaim: ""
  size: 20Gi
  storageClass: ""
  accessMode: ReadWriteMany  # ReadWriteOnce is enough on a cluster of one node.

serviceAccount:
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach Flower (an ingress controller), the metrics or the bundled Redis (clients).
  flowerFrom: []
  metricsFrom: []
  redisFrom: []
