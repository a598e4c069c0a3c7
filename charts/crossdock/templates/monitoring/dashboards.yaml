{{- $settings := .Values.monitoring.dashboards -}}
{{- if $settings.enabled }}
{{- range $path, $_ := .Files.Glob "files/monitoring/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "crossdock.name" $ }}-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $settings.namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (include "crossdock.labels" $ | fromYaml) $settings.labels | toYaml | nindent 4 }}
  {{- with $settings.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  # The sidecar puts everyone's dashboards in one folder, under these names.
  crossdock-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
