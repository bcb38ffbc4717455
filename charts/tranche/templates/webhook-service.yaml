apiVersion: v1
kind: Service
metadata:
  name: tranche
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "tranche.selectorLabels" (.Values.webhook.hostNetwork | default false | ternary "webhook" "operator") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
