{{- if .Values.monitoring.serviceMonitors.enabled }}
{{- range $component := include "tranche.components" . | splitList " " }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tranche-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labelsWith" (dict "root" $ "more" $.Values.monitoring.serviceMonitors.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "tranche.selectorLabels" $component | nindent 6 }}
  endpoints:
    # In these metrics, the labels namespace and pod name the pod with the share, not the pod scraped.
    - {port: metrics, honorLabels: true, interval: {{ $.Values.monitoring.serviceMonitors.interval }}}
{{- end }}
{{- end }}
