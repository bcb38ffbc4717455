{{- /*
On the nodes' network, the webhook runs in pods of its own. The operator's pods stay on the pod network,
because whatever can reach the extender's port can have a pod bound.
*/}}
{{- if .Values.webhook.hostNetwork }}
{{- $port := .Values.webhook.hostPort | default 10270 }}
{{- $healthPort := .Values.webhook.hostHealthPort | default 10271 }}
{{- if eq (int $port) (int $healthPort) }}
  {{- fail "webhook.hostPort and webhook.hostHealthPort cannot be the same" }}
{{- end }}
{{- $contested := dict "key" "tranche.dev/contested" "operator" "Exists" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tranche-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "tranche.selectorLabels" "webhook" | nindent 6 }}
  # A new replica may need the ports of the one that it replaces.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      {{- include "tranche.podMetadata" (dict "root" $ "component" "webhook" "values" .Values.operator "annotations" dict) | nindent 6 }}
    spec:
      {{- include "tranche.podSettings" (dict "root" $ "values" .Values.operator "tolerations" (list $contested)) | nindent 6 }}
      {{- include "tranche.operatorIdentity" . | nindent 6 }}
      hostNetwork: true
      containers:
        - name: webhook
          {{- include "tranche.containerSettings" . | nindent 10 }}
          {{- include "tranche.restrictedSecurityContext" . | nindent 10 }}
          resources: {{ toJson .Values.operator.resources }}
          livenessProbe:
            httpGet: {port: health, path: /livez}
            timeoutSeconds: 5
          args:
            - operator
            - --webhook-only
            - "--webhook-address=[::]:{{ $port }}"
            - "--health-address=[::]:{{ $healthPort }}"
            {{- include "tranche.operatorFlags" . | trim | nindent 12 }}
          env:
            - {name: TRANCHE_LOG, value: {{ .Values.logLevel }}}
          ports:
            - {name: webhook, containerPort: {{ $port }}}
            - {name: health, containerPort: {{ $healthPort }}}
          lifecycle:
            # API servers keep calling a replica for a moment after it has left the Service.
            preStop: {sleep: {seconds: 3}}
{{- end }}
