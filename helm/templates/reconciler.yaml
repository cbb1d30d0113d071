{{- /* Never scaled to zero: it is what makes a timer fall due while there are no workers. */}}
{{- $part := dict "root" . "component" "reconciler" "args" (list "chordal" "reconciler") "values" .Values.reconciler }}
{{- if .Values.metrics.enabled }}
{{- $args := concat $part.args (list "--metrics-address" "0.0.0.0" "--metrics-port" "9108") }}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9108" }}
{{- range $key, $value := dict "args" $args "annotations" $annotations "port" 9108 "from" .Values.networkPolicy.metricsFrom }}
{{- $_ := set $part $key $value }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.reconciler.replicas }}
  {{- include "chordal.pods" $part | nindent 2 }}
{{ include "chordal.disruptionBudget" $part }}
{{- if .Values.metrics.enabled }}
{{ include "chordal.service" $part }}
{{ include "chordal.networkPolicy" $part }}
{{- end }}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
{{- if or (not $.Values.metrics.enabled) (and $.Values.networkPolicy.enabled (not $part.from)) }}
{{- fail "metrics.serviceMonitor: set metrics.enabled, and name Prometheus in networkPolicy.metricsFrom" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "chordal.metadata" (set $part "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "chordal.selector" $part | nindent 6 }}
  endpoints:
    - {port: http, interval: {{ .interval | quote }}}
{{- end }}
{{- end }}
