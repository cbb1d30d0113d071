{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "chordal.metadata" (dict "root" .) | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: password
      name: {{ include "chordal.secret" . | quote }}
      key: {{ .Values.secret.redisPasswordKey | quote }}
    {{- with include "chordal.sentinelPasswordKey" . }}
    - parameter: sentinelPassword
      name: {{ include "chordal.secret" $ | quote }}
      key: {{ . | quote }}
    {{- end }}
    {{- with include "chordal.redisCa" . }}
    - parameter: ca
      name: {{ . | quote }}
      key: ca.crt
    {{- end }}
{{- end }}
