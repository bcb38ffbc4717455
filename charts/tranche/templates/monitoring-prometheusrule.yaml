{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tranche
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labelsWith" (dict "root" $ "more" .labels) | nindent 4 }}
{{- $alerts := $.Files.Get "files/alerts.yaml" | fromYaml }}
{{- $rules := $.Files.Get "files/rules.yaml" | fromYaml }}
spec:
  groups: {{ concat $alerts.groups $rules.groups | toJson }}
{{- end }}
{{- end }}
