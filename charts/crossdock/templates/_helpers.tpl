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

{{/* Selects the operator's pods and their Service. The groups' NetworkPolicies use it too. */}}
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

{{/* For what must outlast the release, under Helm or Argo CD. */}}
{{- define "crossdock.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Delete=false,Prune=false
{{- end -}}

{{/* What the operator may do, as JSON. The defaults are for `helm upgrade --reuse-values`, which brings no new ones. */}}
{{- define "crossdock.rights" -}}
{{- $values := .Values.AsMap -}}
{{- $secret := dig "tls" "secretName" "" $values -}}
{{- $bundle := dig "tls" "caBundle" "" $values -}}
{{- $managed := dig "tls" "certManager" "enabled" false $values -}}
{{- if and $managed (or $secret $bundle) -}}
{{- fail "tls.certManager.enabled leaves no use for tls.secretName or tls.caBundle; set one or the other" -}}
{{- else if and $bundle (not $secret) -}}
{{- fail "tls.caBundle needs tls.secretName, the Secret with the certificate that it signed" -}}
{{- else if and $bundle (or (not (contains "-----BEGIN CERTIFICATE-----" $bundle)) (contains "PRIVATE KEY" $bundle)) -}}
{{- fail "tls.caBundle must be certificates in PEM, with no key; give the file with --set-file" -}}
{{- end -}}
{{- $excluded := dig "excludeNamespaces" (list "kube-system" "kube-public" "kube-node-lease") $values -}}
{{- toJson (dict
  "excluded" (empty .Values.watchNamespaces | ternary $excluded list)
  "templates" (dig "templates" "enabled" true $values)
  "replace" (dig "deadNodes" "replace" true $values)
  "certManager" $managed
  "secret" ($managed | ternary (printf "%s-serving" (include "crossdock.name" .)) $secret)
  "caBundle" $bundle
  "publishes" (not (or $managed $bundle))
) -}}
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
