{{/* At most 26 characters, so that KEDA's "keda-hpa-NAME-worker-QUEUE" fits in 63. */}}
{{- define "chordal.name" -}}
{{- $name := contains "chordal" .Release.Name | ternary .Release.Name (printf "%s-chordal" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 26 -}}
{{- printf "%s-%s" (trunc 19 $name | trimAll "-") (sha256sum .Release.Name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "chordal.secret" -}}
{{- .Values.secret.name | default (include "chordal.name" .) -}}
{{- end -}}

{{- define "chordal.image" -}}
{{- with .Values.image -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end -}}
{{- end -}}

{{/* These three take a dict of `root`, and optionally `component` and a worker's `pool`. */}}
{{- define "chordal.selector" -}}
app.kubernetes.io/name: chordal
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
chordal/pool: {{ . | quote }}
{{- end }}
{{- end -}}

{{- define "chordal.partName" -}}
{{- list (include "chordal.name" .root) .component .pool | compact | join "-" -}}
{{- end -}}

{{- define "chordal.metadata" -}}
name: {{ include "chordal.partName" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "chordal.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with merge (dict) (.labels | default dict) .root.Values.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Takes a list of the root and the Secret's key. */}}
{{- define "chordal.fromSecret" -}}
valueFrom:
  secretKeyRef:
    name: {{ include "chordal.secret" (first .) | quote }}
    key: {{ last . | quote }}
{{- end -}}
