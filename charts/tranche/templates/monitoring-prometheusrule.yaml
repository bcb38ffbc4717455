{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tranche
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
    {{- range $key, $value := .labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec: {{ $.Files.Get "files/alerts.yaml" | fromYaml | toJson }}
{{- end }}
{{- end }}
