{{- if gt (int .Values.operator.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tranche-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tranche.selectorLabels" "operator" | nindent 6 }}
{{- end }}
