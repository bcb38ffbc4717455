# The operator keeps its certificates in this Secret. It is empty here, so that the chart renders the
# same every time.
apiVersion: v1
kind: Secret
metadata:
  name: tranche
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
