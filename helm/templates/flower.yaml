{{- if .Values.flower.enabled }}
{{- $ingress := .Values.flower.ingress }}
{{- $args := list "chordal" "flower" "--address" "0.0.0.0" "--port" "5555" }}
{{- with $ingress.host }}
{{- $args = concat $args (list "--allow-host" .) }}
{{- end }}
{{- $path := trimAll "/" ($ingress.path | default "") }}
{{- with $path }}
{{- $args = concat $args (list "--url-prefix" .) }}
{{- end }}
{{- $args = concat $args .Values.flower.args }}
{{- $part := dict "root" . "component" "flower" "args" $args "values" .Values.flower "port" 5555 "from" .Values.networkPolicy.flowerFrom }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.flower.replicas }}
  {{- include "chordal.pods" $part | nindent 2 }}
{{ include "chordal.service" $part }}
{{ include "chordal.networkPolicy" $part }}
{{- if gt (int .Values.flower.replicas) 1 }}
{{ include "chordal.disruptionBudget" $part }}
{{- end }}
{{- if $ingress.host }}
{{- if and .Values.networkPolicy.enabled (not $part.from) }}
{{- fail "flower.ingress: name your ingress controller in networkPolicy.flowerFrom, or it cannot reach Flower" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: [{{ $ingress.host | quote }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    - host: {{ $ingress.host | quote }}
      http:
        paths:
          - path: {{ print "/" $path | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ include "chordal.partName" $part }}, port: {name: http}}
{{- end }}
{{- end }}
