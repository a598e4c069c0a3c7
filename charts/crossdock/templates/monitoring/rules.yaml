{{- $settings := .Values.monitoring.rules -}}
{{- if $settings.enabled -}}
{{- $group := first (.Files.Get "files/monitoring/alerts.yaml" | fromYaml).groups -}}
{{- $names := list -}}
{{- $rules := list -}}
{{- range $rule := $group.rules -}}
  {{- $names = append $names $rule.alert -}}
  {{- with $settings.runbookUrl -}}
    {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) -}}
  {{- end -}}
  {{- if not (has $rule.alert $settings.disabled) }}{{ $rules = append $rules $rule }}{{ end -}}
{{- end -}}
{{- range $settings.disabled -}}
  {{- if not (has . $names) -}}
    {{- fail (printf "monitoring.rules.disabled: there is no alert %s; the alerts are %s" . (join ", " $names)) -}}
  {{- end -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "crossdock.monitoring.metadata" . | nindent 2 }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
