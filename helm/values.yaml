# docs/how-to/deploy-on-kubernetes.md walks through an installation.

# Your image: the one from the Dockerfile, with your steps added.
image:
  repository: chordal
  tag: ""  # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# An existing Secret, called RELEASE-chordal if no name is given. The chart never holds a secret's value.
secret:
  name: ""
  redisPasswordKey: redis-password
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

workers:
  # One Deployment for each queue. An entry overrides any of `defaults`; `default: null` removes that queue.
  # `queue` gives the real name where that cannot be part of a Kubernetes name.
  queues:
    default: {}
  defaults:
    image: ""  # A full reference, for a queue with an image of its own.
    steps: [steps]
    concurrency: 4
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
      requests: {cpu: 250m, memory: 512Mi}
    nodeSelector: {}
    tolerations: []
    affinity: {}

keda:
  enabled: true
  namespace: keda  # Where KEDA's operator runs, for the network policy.
  pollingInterval: 5
  cooldownPeriod: 120

reconciler:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# Prometheus metrics from the reconciler, with no login. Let the scraper in with `networkPolicy.metricsFrom`.
metrics:
  enabled: false

flower:
  enabled: true
  resources:
    requests: {cpu: 50m, memory: 256Mi}

redis:
  bundled:
    image: redis:8-alpine
    # Keep it to half of the memory request: rewriting the log can double what Redis uses.
    maxmemory: 1gb
    size: 8Gi
    storageClass: ""
    resources:
      requests: {cpu: 250m, memory: 2Gi}
  # With a host, that server is used and none is bundled.
  external:
    host: ""
    port: 6379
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

podAnnotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach Flower (an ingress controller), the metrics or the bundled Redis (clients).
  flowerFrom: []
  metricsFrom: []
  redisFrom: []
