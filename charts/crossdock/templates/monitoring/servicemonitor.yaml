{{- if .Values.monitoring.serviceMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "crossdock.monitoring.metadata" . | nindent 2 }}
spec:
  # Not by app.kubernetes.io/instance, which Argo CD may overwrite.
  selector:
    matchLabels: {{- include "crossdock.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .Values.monitoring.interval }}}
{{- end }}
