# A fleet on one host. Put REDIS_PASSWORD and CHORDAL_FLOWER_AUTH in .env first: see docs/how-to/deploy-with-compose.md.
name: chordal

x-environment: &environment
  CHORDAL_URL: redis://redis:6379/0
  CHORDAL_REDIS_PASSWORD: ${REDIS_PASSWORD:?put a password in .env, as docs/how-to/deploy-with-compose.md shows}
  CHORDAL_STORE: ${STORE_URL:-/var/lib/chordal/store}
  CHORDAL_WITNESS: /var/lib/chordal/witness
  CHORDAL_NAMESPACE: ${CHORDAL_NAMESPACE:-default}
  CHORDAL_LEASE: ${CHORDAL_LEASE:-15}
  CHORDAL_LOG_FORMAT: ${CHORDAL_LOG_FORMAT:-text}
  CHORDAL_WEBHOOK: ${CHORDAL_WEBHOOK:-}
  CHORDAL_OTLP_ENDPOINT: ${CHORDAL_OTLP_ENDPOINT:-}
  # The rest of .env is passed on as it is. These are not for a step to read.
  CHORDAL_FLOWER_AUTH: ""
  FLOWER_OAUTH2_SECRET: ""
  REDIS_PASSWORD: ""

x-settings: &settings
  path: .env
  required: false

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-chordal: &chordal
  <<: *confined
  image: chordal:local
  env_file: [*settings]
  environment: *environment
  volumes:
    # Each container's own, and on disk: large files pass through it.
    - /tmp
    # For your steps' own files, which outlive the containers.
    - data:/data
    - store:/var/lib/chordal/store
    # Lock files, by which any container here can see that another's attempt has died.
    - witness:/var/lib/chordal/witness
  depends_on:
    redis:
      condition: service_healthy
  healthcheck: &healthcheck
    test: [CMD, chordal, health]
    interval: 10s
    timeout: 10s
    retries: 3
    start_period: 30s

services:
  redis:
    <<: *confined
    image: redis:8.8.0-alpine
    user: redis
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-1gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      timeout: 5s
      retries: 5
      start_period: 5m

  worker:
    <<: *chordal
    image: ${WORKER_IMAGE:-chordal:local}
    command:
      - chordal
      - worker
      - --steps
      - ${WORKER_STEPS:-examples/payouts/payouts.py}
      - -c
      - ${WORKER_CONCURRENCY:-4}
      - -Q
      - ${WORKER_QUEUE:-default}
    env_file:
      - *settings
      # Your steps' credentials. No other service gets them.
      - path: worker.env
        required: false
    stop_grace_period: ${WORKER_GRACE:-5m}

  reconciler:
    <<: *chordal
    build: .
    command: [chordal, reconciler]

  flower:
    <<: *chordal
    command: [chordal, flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      CHORDAL_FLOWER_AUTH: ${CHORDAL_FLOWER_AUTH:?put user:password in .env, as docs/how-to/deploy-with-compose.md shows}
      CHORDAL_FLOWER_ROLES: ${CHORDAL_FLOWER_ROLES:-}
      FLOWER_OAUTH2_SECRET: ${FLOWER_OAUTH2_SECRET:-}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')"]

volumes:
  data:
  redis:
  store:
  witness:
