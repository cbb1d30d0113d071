{{- if not .Values.redis.external.host }}
{{- $redis := .Values.redis.bundled }}
{{- $part := dict "root" . "component" "redis" "values" $redis }}
{{- $isReplicated := include "chordal.sentinelMaster" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  serviceName: {{ include "chordal.partName" $part }}
  replicas: {{ $redis.replicas }}
  {{- if $isReplicated }}
  {{- /* Time for a restarted server to catch up, before an update stops the next. */}}
  minReadySeconds: 15
  {{- end }}
  selector:
    matchLabels:
      {{- include "chordal.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "chordal.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "chordal.podSecurity" 999 | nindent 6 }}
      {{- include "chordal.placement" $part | nindent 6 }}
      {{- if and $isReplicated (not $redis.affinity) }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "chordal.selector" $part | nindent 18 }}
      {{- end }}
      containers:
        - name: redis
          {{- include "chordal.redisContainer" $part | nindent 10 }}
          {{- if $isReplicated }}
          command: [sh, -c, {{ .Files.Get "files/start-redis.sh" | quote }}, sh, server]
          {{- else }}
          command:
            - sh
            - -c
            - >-
              exec redis-server "$@" --requirepass "${REDISCLI_AUTH:?the Redis password is empty}"
            - sh
          {{- end }}
          args: [--appendonly, "yes", --appendfsync, always, --save, "", --repl-diskless-sync-delay, "0",
                 --maxmemory, {{ $redis.maxmemory | quote }}, --maxmemory-policy, noeviction]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              {{- /* A replica that is still copying its primary could not stand in for it. */}}
              command: [sh, -c, "redis-cli ping | grep -q PONG && ! redis-cli info replication | grep -q sync_in_progress:1"]
            periodSeconds: 5
            timeoutSeconds: 5
          {{- /* The port is open while a long log is replayed, when PING would fail. */}}
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 20
          {{- include "chordal.resources" $redis.resources | nindent 10 }}
        {{- if $isReplicated }}
        - name: sentinel
          {{- include "chordal.redisContainer" $part | nindent 10 }}
          command: [sh, -c, {{ .Files.Get "files/start-redis.sh" | quote }}, sh, sentinel]
          ports:
            - {name: sentinel, containerPort: 26379}
          readinessProbe:
            tcpSocket: {port: sentinel}
            periodSeconds: 5
          {{- include "chordal.resources" $redis.sentinelResources | nindent 10 }}
        {{- end }}
        {{- with $redis.sidecars }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $redis.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ $redis.size | quote }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  selector:
    {{- include "chordal.selector" $part | nindent 4 }}
  ports:
    {{- if $isReplicated }}
    - {name: sentinel, port: 26379, targetPort: sentinel}
    {{- else }}
    - {name: redis, port: 6379, targetPort: redis}
    {{- end }}
{{- if $isReplicated }}
{{- /* A Service for each pod gives it an address that outlives it, which Sentinel needs. */}}
{{- range $number := until (int $redis.replicas) }}
{{- $pod := dict "root" $ "component" "redis" "pool" (toString $number) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chordal.metadata" $pod | nindent 2 }}
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ include "chordal.partName" $pod }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
    - {name: sentinel, port: 26379, targetPort: sentinel}
{{- end }}
{{ include "chordal.disruptionBudget" (set $part "maxUnavailable" 1) }}
{{- end }}
{{- end }}
