{{/* The metadata of an object that the Prometheus Operator selects. */}}
{{- define "crossdock.monitoring.metadata" -}}
name: {{ include "crossdock.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- merge (include "crossdock.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end -}}
