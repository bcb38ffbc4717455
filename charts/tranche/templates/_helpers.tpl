{{/*
Object names are fixed, and do not include the release's name. A cluster can have only one scheduler
called tranche, so it can have only one release.

A template that takes several arguments takes them as a dict, in which "root" is the chart's $.
*/}}

{{/* A map of labels or annotations, in which YAML may have read a value as a number or a boolean. */}}
{{- define "tranche.stringMap" -}}
{{- $strings := dict -}}
{{- range $key, $value := . -}}
  {{- /* toJson prints a number without an exponent. */ -}}
  {{- $_ := set $strings $key (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- end -}}
{{ toYaml $strings }}
{{- end }}

{{/* The labels of every object. */}}
{{- define "tranche.labels" -}}
{{ include "tranche.labelsWith" (dict "root" . "more" dict) }}
{{- end }}

{{/* The same with more labels, which override commonLabels. Takes "root" and "more". */}}
{{- define "tranche.labelsWith" -}}
{{- $own := dict
  "app.kubernetes.io/name" "tranche"
  "app.kubernetes.io/instance" .root.Release.Name
  "app.kubernetes.io/version" .root.Chart.AppVersion
  "app.kubernetes.io/managed-by" .root.Release.Service
-}}
{{ include "tranche.stringMap" (mergeOverwrite dict (.root.Values.commonLabels | default dict) (.more | default dict) $own) }}
{{- end }}

{{/*
The metadata of a component's pods. Takes "root", "component", "values" (its section) and "annotations"
(added to those in the values).
*/}}
{{- define "tranche.podMetadata" -}}
{{- $values := .values -}}
{{- $selector := include "tranche.selectorLabels" .component | fromYaml -}}
labels:
  {{- include "tranche.stringMap" (mergeOverwrite dict (.root.Values.commonLabels | default dict) ($values.podLabels | default dict) $selector) | nindent 2 }}
{{- with mergeOverwrite dict ($values.podAnnotations | default dict) .annotations }}
annotations:
  {{- include "tranche.stringMap" . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The labels that select a component's pods. Takes the component: "operator", "node" or "webhook". */}}
{{- define "tranche.selectorLabels" -}}
app.kubernetes.io/name: tranche
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* The user name with which the operator and its scheduler call the API server. */}}
{{- define "tranche.operatorUser" -}}
system:serviceaccount:{{ .Release.Namespace }}:tranche-operator
{{- end }}

{{/*
The fields of a pod's spec that the operator and the agent have in common.
Takes "root", "values" (the component's section) and "tolerations" (added to those in the values).
*/}}
{{- define "tranche.podSettings" -}}
{{- $platform := dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64" -}}
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
nodeSelector:
  {{- include "tranche.stringMap" (mergeOverwrite $platform (.values.nodeSelector | default dict)) | nindent 2 }}
tolerations: {{ toJson (concat (.values.tolerations | default list) .tolerations) }}
priorityClassName: {{ .values.priorityClassName | quote }}
enableServiceLinks: false
{{- with .values.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The fields that the operator's container and the agent's have in common. */}}
{{- define "tranche.containerSettings" -}}
{{- /* YAML may have read the tag as a number, which toJson prints without an exponent. */ -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {port: health, path: /livez}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {port: health, path: /readyz}
  timeoutSeconds: 5
  periodSeconds: 2
{{- end }}

{{- define "tranche.restrictedSecurityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/*
How the API server calls one of the webhooks. Takes "root" and "path".
The operator, or cert-manager, fills in the caBundle.
*/}}
{{- define "tranche.webhookClient" -}}
admissionReviewVersions: [v1]
sideEffects: {{ .sideEffects | default "None" }}
clientConfig:
  service: {name: tranche, namespace: {{ .root.Release.Namespace | quote }}, path: {{ .path }}}
{{- end }}

{{/* The binding that puts a ValidatingAdmissionPolicy into force. Takes "root" and "name". */}}
{{- define "tranche.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels:
    {{- include "tranche.labels" .root | nindent 4 }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
{{- end }}
