{{/* Short enough to leave room for "-coordinator". */}}
{{- define "crossdock.name" -}}
{{- $name := contains "crossdock" .Release.Name | ternary .Release.Name (printf "crossdock-%s" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "crossdock.labels" -}}
app.kubernetes.io/name: crossdock
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The name and labels of one of the release's own objects. */}}
{{- define "crossdock.metadata" -}}
name: {{ include "crossdock.name" . }}
labels: {{- include "crossdock.labels" . | nindent 2 }}
{{- end -}}

{{/* Selects the operator's pods. The groups' NetworkPolicies use it too. */}}
{{- define "crossdock.selector" -}}
crossdock.dev/operator: {{ include "crossdock.name" . }}
{{- end -}}

{{- define "crossdock.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end -}}

{{/* What Pod Security "restricted" asks. The uid is the image's, or the one that OpenShift assigns. */}}
{{- define "crossdock.securityContext" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* The operator's --agent argument. */}}
{{- define "crossdock.agent" -}}
{{- $agent := .Values.agent -}}
{{- if eq (int $agent.peerPort) (int $agent.metricsPort) -}}
{{- fail "agent.peerPort and agent.metricsPort must differ" -}}
{{- end -}}
{{- $secrets := list -}}
{{- range .Values.imagePullSecrets }}{{ $secrets = append $secrets .name }}{{ end -}}
{{- $settings := dict
  "image" (include "crossdock.image" .)
  "pullPolicy" .Values.image.pullPolicy
  "pullSecrets" $secrets
  "requests" ($agent.resources.requests | default dict)
  "limits" ($agent.resources.limits | default dict)
  "peerPort" (int $agent.peerPort)
  "metricsPort" (int $agent.metricsPort)
-}}
{{- if .Values.sharedMemory.enabled }}{{ $_ := set $settings "hostPath" .Values.sharedMemory.hostPath }}{{ end -}}
{{- toJson $settings -}}
{{- end -}}
