{{- if .Values.networkPolicy.enabled }}
{{- /* Nothing gets in but what another policy allows. The way out stays open, for steps. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chordal.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "chordal.selector" (dict "root" .) | nindent 6 }}
  policyTypes: [Ingress]
{{- if not .Values.redis.external.host }}
{{- $part := dict "root" . "component" "redis" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "chordal.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}{{ if include "chordal.sentinelMaster" . }}, {port: 26379}{{ end }}]
      from:
        - podSelector:
            matchLabels:
              {{- include "chordal.selector" (dict "root" .) | nindent 14 }}
        {{- if .Values.keda.enabled }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Values.keda.namespace | quote }}
        {{- end }}
        {{- with .Values.networkPolicy.redisFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
