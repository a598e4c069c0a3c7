{{- if .Values.monitoring.podMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "crossdock.monitoring.metadata" . | nindent 2 }}
spec:
  # The agent labels its series with `group` itself. This label is not copied there: it would displace
  # the agent's, and is the same for all replicas of a LeaderWorkerSet.
  selector:
    matchExpressions: [{key: crossdock.dev/group, operator: Exists}]
  {{- with .Values.watchNamespaces }}
  namespaceSelector: {matchNames: {{ toJson . }}}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  podMetricsEndpoints:
    - {port: crossdock-http, interval: {{ .Values.monitoring.interval }}}
{{- end }}
