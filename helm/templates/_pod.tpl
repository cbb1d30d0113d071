{{/* What the "restricted" Pod Security Standard asks of a pod. Takes the user's id. */}}
{{- define "chordal.podSecurity" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- end -}}

{{- define "chordal.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{/* Without a memory limit of its own, a container gets what it requests. So a leak cannot take its node down. */}}
{{- define "chordal.resources" -}}
resources:
  {{- $limits := pick (.requests | default dict) "memory" }}
  {{- toYaml (merge (deepCopy .) (dict "limits" $limits)) | nindent 2 }}
{{- end -}}

{{/* The rest take a part: a dict of `root`, `component`, the part's `values`, and for Chordal's own pods `args`.
It may also have a `pool`, a `port`, `annotations`, and the peers in `from` that may reach that port. */}}
{{- define "chordal.podMetadata" -}}
labels:
  {{- include "chordal.selector" . | nindent 2 }}
  {{- with merge (dict) (.values.podLabels | default dict) .root.Values.podLabels .root.Values.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with merge (dict) (.values.podAnnotations | default dict) .root.Values.podAnnotations (.annotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Where and how a pod runs. The part's own values come before those in `pods`. */}}
{{- define "chordal.placement" -}}
{{- $values := deepCopy .root.Values.pods -}}
{{- range $name, $value := .values }}{{ if $value }}{{ $_ := set $values $name $value }}{{ end }}{{ end -}}
{{- $selector := dict "labelSelector" (dict "matchLabels" (include "chordal.selector" . | fromYaml)) -}}
topologySpreadConstraints:
  {{- range $values.topologySpreadConstraints }}
  - {{ toJson (.labelSelector | empty | ternary (merge (deepCopy .) $selector) .) }}
  {{- end }}
{{- range $name := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "initContainers" "terminationGracePeriodSeconds" }}
{{- with get $values $name }}
{{ $name }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end -}}

{{/* The selector and pod of a Chordal Deployment. */}}
{{- define "chordal.pods" -}}
selector:
  matchLabels:
    {{- include "chordal.selector" . | nindent 4 }}
template:
  {{- include "chordal.pod" . | nindent 2 }}
{{- end -}}

{{- define "chordal.pod" -}}
{{- $root := .root -}}
{{- $all := $root.Values -}}
metadata:
  {{- include "chordal.podMetadata" . | nindent 2 }}
spec:
  serviceAccountName: {{ include "chordal.name" $root }}
  {{- include "chordal.podSecurity" 10001 | nindent 2 }}
  {{- include "chordal.placement" . | nindent 2 }}
  {{- if eq .component "backup" }}
  restartPolicy: Never
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ .values.image | default (include "chordal.image" $root) | quote }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      args: {{ toJson .args }}
      {{- include "chordal.containerSecurity" . | nindent 6 }}
      env:
        {{- include "chordal.env" . | nindent 8 }}
      {{- with concat $all.envFrom (.values.envFrom | default list) }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .port }}
      ports:
        - {name: http, containerPort: {{ . }}}
      {{- end }}
      {{- if ne .component "backup" }}
      {{- include "chordal.probes" . | nindent 6 }}
      {{- end }}
      {{- include "chordal.resources" .values.resources | nindent 6 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: witness, mountPath: /var/lib/chordal/witness}
        {{- if not $all.store.url }}
        - {name: store, mountPath: /var/lib/chordal/store}
        {{- end }}
        {{- if include "chordal.redisCa" $root }}
        - {name: redis-ca, mountPath: /etc/chordal/redis, readOnly: true}
        {{- end }}
        {{- with concat $all.volumeMounts (.values.volumeMounts | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- with .values.sidecars }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- /* It outlives the container, so a restarted one sees that its predecessor's locks are free.
    A network volume would not do: it can free the lock of a process that is only cut off. */}}
    - {name: witness, emptyDir: {}}
    {{- if not $all.store.url }}
    - name: store
      persistentVolumeClaim:
        claimName: {{ $all.store.existingClaim | default (printf "%s-store" (include "chordal.name" $root)) | quote }}
    {{- end }}
    {{- with include "chordal.redisCa" $root }}
    - name: redis-ca
      secret:
        secretName: {{ . | quote }}
        items: [{key: ca.crt, path: ca.crt}]
    {{- end }}
    {{- with concat $all.volumes (.values.volumes | default list) }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{- define "chordal.env" -}}
- name: CHORDAL_URL
  value: {{ include "chordal.redisUrl" .root | quote }}
- name: CHORDAL_REDIS_PASSWORD
  {{- include "chordal.fromSecret" (list .root .root.Values.secret.redisPasswordKey) | nindent 2 }}
{{- with include "chordal.sentinelPasswordKey" .root }}
- name: CHORDAL_SENTINEL_PASSWORD
  {{- include "chordal.fromSecret" (list $.root .) | nindent 2 }}
{{- end }}
- name: CHORDAL_STORE
  value: {{ .root.Values.store.url | default "/var/lib/chordal/store" | quote }}
- name: CHORDAL_WITNESS
  value: /var/lib/chordal/witness
{{- range $name, $value := .root.Values.settings }}
- name: CHORDAL_{{ upper $name }}
  {{- if kindIs "slice" $value }}
  value: {{ join "," $value | quote }}
  {{- else if kindIs "string" $value }}
  value: {{ quote $value }}
  {{- else }}
  {{- /* `quote` alone would write two million as 2e+06. */}}
  value: {{ toJson $value | quote }}
  {{- end }}
{{- end }}
{{- if eq .component "flower" }}
- name: CHORDAL_FLOWER_AUTH
  {{- include "chordal.fromSecret" (list .root .root.Values.secret.flowerAuthKey) | nindent 2 }}
{{- $roles := list }}
{{- range $user, $role := .values.roles }}
{{- $roles = append $roles (print $user ":" $role) }}
{{- end }}
{{- with $roles }}
- name: CHORDAL_FLOWER_ROLES
  value: {{ join "," . | quote }}
{{- end }}
{{- end }}
{{- with concat .root.Values.env (.values.env | default list) }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "chordal.probes" -}}
{{- $ready := dict "exec" (dict "command" (list "chordal" "health")) -}}
{{- /* A restart cannot bring Redis back, and would cut off the steps that are running. */ -}}
{{- $alive := dict "exec" (dict "command" (list "chordal" "health" "--liveness")) -}}
{{- if eq .component "flower" -}}
{{- $ready = dict "httpGet" (dict "path" "/healthcheck" "port" "http") -}}
{{- $alive = $ready -}}
{{- else if .port -}}
{{- /* An unready pod is not scraped, and its metrics are what report an outage. */ -}}
{{- $ready = $alive -}}
{{- end -}}
startupProbe:
  {{- toYaml $alive | nindent 2 }}
  periodSeconds: 3
  timeoutSeconds: 20
  failureThreshold: 100
readinessProbe:
  {{- toYaml $ready | nindent 2 }}
  periodSeconds: 20
  timeoutSeconds: 20
livenessProbe:
  {{- toYaml $alive | nindent 2 }}
  periodSeconds: 30
  timeoutSeconds: 20
  failureThreshold: 4
{{- end -}}

{{- define "chordal.service" -}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chordal.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "chordal.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .port }}, targetPort: http}
{{- end -}}

{{/* Lets the peers in `from` reach the part's `port`. An empty `from` would let everybody in. */}}
{{- define "chordal.networkPolicy" -}}
{{- if and .root.Values.networkPolicy.enabled .from -}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chordal.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "chordal.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .port }}}]
      from:
        {{- toYaml .from | nindent 8 }}
{{- end -}}
{{- end -}}

{{- define "chordal.disruptionBudget" -}}
{{- if .root.Values.disruptionBudget.enabled -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "chordal.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .maxUnavailable | default .root.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "chordal.selector" . | nindent 6 }}
{{- end -}}
{{- end -}}
