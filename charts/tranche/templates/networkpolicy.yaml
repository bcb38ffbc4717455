{{- $settings := .Values.networkPolicy | default dict }}
{{- if dig "enabled" true $settings }}
{{- /* `helm upgrade --reuse-values` from 0.1.0 has no such values. A test keeps this list equal to theirs. */}}
{{- $usual := list "monitoring" "prometheus" "observability" "kube-system" "gmp-system" "gke-gmp-system" "amazon-cloudwatch" "opentelemetry-operator-system" "openshift-monitoring" "openshift-user-workload-monitoring" "cattle-monitoring-system" "datadog" }}
{{- $namespaces := append (dig "metricsNamespaces" $usual $settings) .Release.Namespace | uniq }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tranche
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tranche
  policyTypes: [Ingress]
  # A pod's own node can always reach it, so the kubelet's probes need no rule.
  ingress:
    # A managed control plane has no address that a policy could name.
    - ports: [{port: {{ .Values.webhook.port }}}]
    - ports: [{port: 8080}]
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $namespaces }}}
        {{- range $settings.metricsFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
