apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: tranche
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
  {{- if .Values.webhook.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/tranche
  {{- end }}
webhooks:
  # These only report mistakes early, so they fail open. Each pod is checked again when it is created.
  {{- range $name, $job := dict "templates" "object" "cronjobs" "object.?spec.?jobTemplate" }}
  - name: {{ $name }}.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/templates") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      {{- if eq $name "cronjobs" }}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE]}
      {{- else }}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE, UPDATE]}
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, statefulsets, daemonsets, replicasets]
        operations: [CREATE, UPDATE]
      {{- end }}
    matchConditions:
      - name: mentions-tranche
        expression: >-
          [object.?metadata.?annotations.orValue({}), {{ $job }}.?metadata.?annotations.orValue({})]
          .exists(all, all.exists(key, {{ include "tranche.cel.isOurKey" $ }})) ||
          {{- include "tranche.cel.isOurPod" (dict "root" $ "pod" (print $job ".?spec.?template")) | nindent 10 }}
  {{- end }}
  {{- with .Values.pods.keepSchedulers }}
  # A Binding does not show whether its pod has a share, so this gets those of all pods, and must fail
  # open. A pod that is bound unchecked waits on its node until it has room there.
  - name: bindings.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/bindings" "sideEffects" "NoneOnDryRun") | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/binding, bindings], operations: [CREATE]}
    matchConditions:
      - name: not-the-operator
        expression: request.userInfo.username != '{{ include "tranche.operatorUser" $ }}'
      {{- if not (has "default-scheduler" .) }}
      - name: not-the-default-scheduler
        expression: request.userInfo.username != 'system:kube-scheduler'
      {{- end }}
  {{- end }}
