{{- with .Values.backup }}
{{- if .url }}
{{- $args := list "chordal" "backup" .url "--keep" (toString .keep) }}
{{- $part := dict "root" $ "component" "backup" "args" $args "values" . }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "chordal.metadata" $part | nindent 2 }}
spec:
  schedule: {{ .schedule | quote }}
  timeZone: {{ .timeZone | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        {{- include "chordal.pod" $part | nindent 8 }}
{{- end }}
{{- end }}
