{{/* The name under which Sentinels know the primary. It is empty if there are none. */}}
{{- define "chordal.sentinelMaster" -}}
{{- with .Values.redis -}}
{{- if .external.host }}{{ .external.sentinelMaster }}{{ else if gt (int .bundled.replicas) 1 }}chordal{{ end -}}
{{- end -}}
{{- end -}}

{{/* Separated by spaces. They are fully qualified, because KEDA connects from its own namespace. */}}
{{- define "chordal.redisHosts" -}}
{{- $hosts := list -}}
{{- if .Values.redis.external.host -}}
{{- $hosts = splitList "," .Values.redis.external.host -}}
{{- else if include "chordal.sentinelMaster" . -}}
{{- range until (int .Values.redis.bundled.replicas) -}}
{{- $hosts = append $hosts (printf "%s-redis-%d.%s.svc" (include "chordal.name" $) . $.Release.Namespace) -}}
{{- end -}}
{{- else -}}
{{- $hosts = list (printf "%s-redis.%s.svc" (include "chordal.name" .) .Release.Namespace) -}}
{{- end -}}
{{- join " " $hosts -}}
{{- end -}}

{{/* Each host with its port, separated by commas. */}}
{{- define "chordal.redisAddresses" -}}
{{- $port := include "chordal.sentinelMaster" . | empty | ternary 6379 26379 -}}
{{- with .Values.redis.external }}{{ if .host }}{{ $port = .port | default $port }}{{ end }}{{ end -}}
{{- include "chordal.redisHosts" . | replace " " (printf ":%v," $port) }}:{{ $port -}}
{{- end -}}

{{- define "chordal.redisUrl" -}}
{{- $external := .Values.redis.external -}}
{{- $master := include "chordal.sentinelMaster" . -}}
{{- $tls := and $external.host $external.tls -}}
{{ if $master }}sentinel{{ else if $tls }}rediss{{ else }}redis{{ end }}://
{{- if and $external.host $external.username }}{{ urlquery $external.username }}@{{ end -}}
{{ include "chordal.redisAddresses" . }}{{ with $master }}/{{ . }}{{ end }}/{{ if $external.host }}{{ $external.database }}{{ else }}0{{ end }}
{{- if $tls }}?ssl_cert_reqs=required{{ end -}}
{{- if include "chordal.redisCa" . }}&ssl_ca_certs=/etc/chordal/redis/ca.crt{{ end -}}
{{- end -}}

{{- define "chordal.redisCa" -}}
{{- with .Values.redis.external }}{{ if and .host .tls }}{{ .caSecret }}{{ end }}{{ end -}}
{{- end -}}

{{/* The Secret's key for the Sentinels' password. It is empty if they have none. */}}
{{- define "chordal.sentinelPasswordKey" -}}
{{- if include "chordal.sentinelMaster" . -}}
{{- .Values.redis.external.host | empty | ternary .Values.secret.redisPasswordKey .Values.secret.sentinelPasswordKey -}}
{{- end -}}
{{- end -}}

{{/* What the bundled server's container and its Sentinel's have in common. */}}
{{- define "chordal.redisContainer" -}}
image: {{ .values.image | quote }}
workingDir: /data
env:
  - name: REDISCLI_AUTH
    {{- include "chordal.fromSecret" (list .root .root.Values.secret.redisPasswordKey) | nindent 4 }}
  {{- if include "chordal.sentinelMaster" .root }}
  - {name: HOSTS, value: {{ include "chordal.redisHosts" .root | quote }}}
  - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  {{- end }}
{{ include "chordal.containerSecurity" . }}
volumeMounts:
  - {name: data, mountPath: /data}
{{- end -}}
