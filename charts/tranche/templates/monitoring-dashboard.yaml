{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labelsWith" (dict "root" $ "more" .labels) | nindent 4 }}
data:
  tranche.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
  tranche-teams.json: {{ $.Files.Get "files/dashboard-teams.json" | toJson }}
{{- end }}
{{- end }}
