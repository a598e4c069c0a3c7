{{- /* Here and not in crds/, which Helm never upgrades. "keep" saves users' groups from an uninstall. */ -}}
{{- $crd := .Files.Get "files/communicatorgroups.yaml" | fromYaml -}}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") -}}
{{- $_ := set $crd.metadata "labels" (include "crossdock.labels" . | fromYaml) -}}
{{ toYaml $crd }}
