{{- if ne .Release.Namespace "kube-system" }}
# GKE admits pods of these classes outside kube-system only where a quota covers them.
apiVersion: v1
kind: ResourceQuota
{{ include "tranche.metadata" (list . "tranche-critical-pods" true) }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
