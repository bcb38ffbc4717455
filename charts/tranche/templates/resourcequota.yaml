{{- if ne .Release.Namespace "kube-system" }}
# Outside kube-system, GKE admits pods of these priority classes only if a ResourceQuota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: tranche-critical-pods
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
