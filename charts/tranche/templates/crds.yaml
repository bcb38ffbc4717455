{{- /* The CRDs are templates, so that upgrades update them. An uninstall keeps the quotas. */}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if has $crd.spec.names.kind (list "GpuMemoryQuota" "ClusterGpuMemoryQuota") }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
