{{- range $component := include "tranche.components" . | splitList " " }}
---
apiVersion: v1
kind: Service
metadata:
  name: tranche-{{ $component }}-metrics
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
spec:
  clusterIP: None
  # The metrics of a pod that is not ready say why it is not.
  publishNotReadyAddresses: true
  selector:
    {{- include "tranche.selectorLabels" $component | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: health}
{{- end }}
