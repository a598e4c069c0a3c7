{{- if .Values.monitoring.serviceMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "crossdock.monitoring.metadata" . | nindent 2 }}
spec:
  # The coordinator's Service matches too, but has no such port.
  selector:
    matchLabels:
      app.kubernetes.io/name: crossdock
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  endpoints:
    - {port: metrics, interval: {{ .Values.monitoring.interval }}}
{{- end }}
