apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: tranche
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
  {{- if .Values.webhook.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/tranche
  {{- end }}
webhooks:
  # This can safely fail closed, because it is sent only the pods that mention Tranche.
  - name: pods.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/pods") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - name: mentions-tranche
        expression: {{ include "tranche.cel.isOurPod" (dict "root" $ "pod" "object") | quote }}
      - name: not-a-placeholder
        expression: request.userInfo.username != '{{ include "tranche.operatorUser" . }}'
  {{- if .Values.jobs.writeSlices }}
  - name: jobs.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/jobs") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
    matchConditions:
      - name: mentions-tranche
        expression: {{ include "tranche.cel.isOurPod" (dict "root" $ "pod" "object.?spec.?template") | quote }}
  - name: reapplied-jobs.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/reapplied-jobs") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [UPDATE]}
    matchConditions:
      - name: mentions-tranche
        expression: {{ printf "[object, oldObject].exists(job, %s)" (include "tranche.cel.isOurPod" (dict "root" $ "pod" "job.?spec.?template")) | quote }}
      - name: changes-the-template
        expression: object.spec.template != oldObject.spec.template
  {{- end }}
  # Lets a manifest be applied again to the pod that was made from it, which the API server would
  # otherwise refuse. It may change a size, so it must come before resizes.tranche.dev.
  - name: reapplied-pods.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/reapplied-pods") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: was-admitted
        expression: {{ include "tranche.cel.isPlacedByTranche" "oldObject" | quote }}
      - name: not-the-operator
        expression: request.userInfo.username != '{{ include "tranche.operatorUser" . }}'
      - name: changes-what-admission-reads
        expression: >-
          object.spec != oldObject.spec
          || ['tranche.dev/placement'{{ if .Values.peers.kai }}, 'gpu-memory', 'gpu-fraction'{{ end }}]
          .exists(key, object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
          {{- if .Values.peers.kai }}
          || object.metadata.?annotations.orValue({}).exists(key, key.contains('.gpu-memory.')
          && object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
          {{- end }}
  - name: resizes.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/resizes") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: changes-a-size
        expression: >-
          [object, oldObject].exists(pod, pod.metadata.?annotations.orValue({}).exists(key,
          {{ include "tranche.cel.isResizableKey" . }}
          && object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key]))
  - name: ephemeral-containers.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/ephemeral-containers") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}
    matchConditions:
      - name: has-a-share
        expression: {{ include "tranche.cel.hasResource" (dict "pod" "oldObject" "test" "key in ['tranche.dev/slices', 'tranche.dev/claimed-slices']") | quote }}
  # This is a mutating webhook because only those run before the schema, whose messages say less.
  - name: quotas.tranche.dev
    {{- include "tranche.webhookClient" (dict "root" $ "path" "/quotas") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {apiGroups: [tranche.dev], apiVersions: ["*"], resources: [gpumemoryquotas, clustergpumemoryquotas], operations: [CREATE, UPDATE]}
