{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
    {{- range $key, $value := .labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
data:
  tranche.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
