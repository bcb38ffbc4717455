apiVersion: v1
kind: Service
{{ include "tranche.metadata" (list . "tranche" true) }}
spec:
  selector: {{ include "tranche.selector" "operator" }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
# Empty here, so that the chart renders the same each time. The operator keeps its certificates in it.
apiVersion: v1
kind: Secret
{{ include "tranche.metadata" (list . "tranche" true) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "tranche.metadata" (list . "tranche") }}
{{- include "tranche.trust" . }}
webhooks:
  # It fails closed, and is sent no pod that does not mention Tranche.
  - name: pods.tranche.dev
    {{- include "tranche.webhook" (list . "/pods") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - name: mentions-tranche
        expression: {{ include "tranche.isOurPod" (list . "object") | quote }}
      - name: not-a-stand-in
        expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:tranche-operator'
  {{- if .Values.jobs.writeSlices }}
  - name: jobs.tranche.dev
    {{- include "tranche.webhook" (list . "/jobs") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
    matchConditions:
      - name: mentions-tranche
        expression: {{ include "tranche.isOurPod" (list . "object.?spec.?template") | quote }}
  - name: reapplied-jobs.tranche.dev
    {{- include "tranche.webhook" (list . "/reapplied-jobs") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [UPDATE]}
    matchConditions:
      - name: mentions-tranche
        expression: {{ include "tranche.isOurPod" (list . "oldObject.?spec.?template") | quote }}
      - name: changes-the-template
        expression: object.spec.template != oldObject.spec.template
  {{- end }}
  # Without it, the API server refuses the update. It may change a size, so it comes before the next.
  - name: reapplied-pods.tranche.dev
    {{- include "tranche.webhook" (list . "/reapplied-pods") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: was-admitted
        expression: oldObject.spec.schedulerName == 'tranche'
      - name: not-the-operator
        expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:tranche-operator'
      - name: changes-what-admission-reads
        expression: >-
          object.spec != oldObject.spec
          || ['tranche.dev/placement'{{ if .Values.peers.kai }}, 'gpu-memory', 'gpu-fraction'{{ end }}]
          .exists(key, object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
  - name: resizes.tranche.dev
    {{- include "tranche.webhook" (list . "/resizes") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: changes-a-size
        expression: >-
          [object, oldObject].exists(pod, pod.metadata.?annotations.orValue({}).exists(key,
          {{ include "tranche.isSizeKey" . }}
          && object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key]))
  - name: ephemeral-containers.tranche.dev
    {{- include "tranche.webhook" (list . "/ephemeral-containers") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}
    matchConditions:
      - name: has-a-share
        expression: {{ include "tranche.hasResource" (list "oldObject" "key == 'tranche.dev/slices'") | quote }}
  # Here, because only mutating webhooks come before the schema, whose messages say less.
  - name: quotas.tranche.dev
    {{- include "tranche.webhook" (list . "/quotas") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {apiGroups: [tranche.dev], apiVersions: ["*"], resources: [gpumemoryquotas], operations: [CREATE, UPDATE]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "tranche.metadata" (list . "tranche") }}
{{- include "tranche.trust" . }}
webhooks:
  # These only bring errors forward. Each pod is checked again when it is made.
  {{- range $name, $job := dict "templates" "object" "cronjobs" "object.?spec.?jobTemplate" }}
  - name: {{ $name }}.tranche.dev
    {{- include "tranche.webhook" (list $ "/templates") | nindent 4 }}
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
          .exists(all, all.exists(key, {{ include "tranche.isOurKey" $ }})) ||
          {{- include "tranche.isOurPod" (list $ (print $job ".?spec.?template")) | nindent 10 }}
  {{- end }}
