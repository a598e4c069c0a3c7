{{- if .Values.networkPolicy.enabled -}}
# The operator makes each group's own policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "crossdock.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- include "crossdock.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    # No selector can name the API server, or an agent on its node's network. Agents prove who they are.
    - ports: [{port: webhook}, {port: coordinator}]
    - ports: [{port: metrics}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
  egress: [{}]
{{- end }}
