{{- if gt (int .Values.operator.replicas) 1 }}
{{- range $component := without (include "tranche.components" . | splitList " ") "node" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tranche-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tranche.selectorLabels" $component | nindent 6 }}
{{- end }}
{{- end }}
