{{- $external := .Values.redis.external }}
{{- $master := include "chordal.sentinelMaster" . }}
{{- $inCluster := and $external.host $external.cluster }}
{{- range $pool, $overrides := .Values.workers.queues }}
{{- if not (kindIs "invalid" $overrides) }}
{{- $worker := mergeOverwrite (deepCopy $.Values.workers.defaults) $overrides }}
{{- if gt (int $worker.minReplicas) (int $worker.maxReplicas) }}
{{- fail (printf "workers.queues.%s: minReplicas %v is above maxReplicas %v" $pool $worker.minReplicas $worker.maxReplicas) }}
{{- end }}
{{- $queue := $worker.queue | default $pool }}
{{- $args := list "chordal" "worker" }}
{{- range $worker.steps }}
{{- $args = concat $args (list "--steps" .) }}
{{- end }}
{{- if ne (int $worker.asyncSlots) 100 }}
{{- $args = concat $args (list "--async-slots" (toString (int $worker.asyncSlots))) }}
{{- end }}
{{- $args = concat $args (list "-c" (toString $worker.concurrency) "-Q" $queue) $worker.args }}
{{- $part := dict "root" $ "component" "worker" "pool" $pool "args" $args "values" $worker }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  {{- if not $.Values.keda.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  {{- include "chordal.pods" $part | nindent 2 }}
{{ include "chordal.disruptionBudget" $part }}
{{- if $.Values.keda.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "chordal.partName" $part }}
  minReplicaCount: {{ $worker.minReplicas }}
  maxReplicaCount: {{ $worker.maxReplicas }}
  pollingInterval: {{ $.Values.keda.pollingInterval }}
  cooldownPeriod: {{ $.Values.keda.cooldownPeriod }}
  advanced:
    scalingModifiers:
      {{- /* The slots that are needed: one for each step, except that overlapping steps share theirs. */}}
      formula: {{ printf "load - overlapping + overlapping / %d" (int $worker.asyncSlots) | quote }}
      target: {{ $worker.concurrency | quote }}
      activationTarget: "0"
      metricType: AverageValue
  triggers:
    {{- range $set := list "load" "overlapping" }}
    - name: {{ $set }}
      type: redis{{ if $master }}-sentinel{{ else if $inCluster }}-cluster{{ end }}
      metadata:
        address{{ if or $master $inCluster }}es{{ end }}: {{ include "chordal.redisAddresses" $ | quote }}
        {{- with $master }}
        sentinelMaster: {{ . | quote }}
        {{- end }}
        {{- /* Ready plus running. Celery's own list is empty while a long step runs. */}}
        listName: {{ printf (empty $inCluster | ternary "chordal:%s:%s:%s" "chordal:{%s}:%s:%s") $.Values.settings.namespace $set $queue | quote }}
        listLength: {{ $worker.concurrency | quote }}
        activationListLength: "0"
        {{- if $external.host }}
        databaseIndex: {{ $external.database | quote }}
        enableTLS: {{ $external.tls | quote }}
        unsafeSsl: "false"
        {{- with $external.username }}
        username: {{ . | quote }}
        {{- end }}
        {{- end }}
      authenticationRef:
        name: {{ include "chordal.name" $ }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
