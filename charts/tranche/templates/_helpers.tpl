{{/*
Names are fixed: a cluster has one scheduler called tranche, so it has one release.
*/}}

{{/* Takes (list $ NAME), and (list $ NAME true) for an object in the release's namespace. */}}
{{- define "tranche.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ index . 1 }}
  {{- if gt (len .) 2 }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels:
    app.kubernetes.io/name: tranche
    app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
    app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Follows tranche.metadata. Takes a map of labels. */}}
{{- define "tranche.moreLabels" -}}
{{- range $key, $value := . }}
    {{ quote $key }}: {{ quote $value }}
{{- end }}
{{- end }}

{{/* Follows tranche.metadata in a webhook's configuration. */}}
{{- define "tranche.trust" -}}
{{- if .Values.webhook.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/tranche
{{- end }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "tranche.selector" -}}
{app.kubernetes.io/name: tranche, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* Takes (list $ VALUES_OF_THE_COMPONENT TOLERATION...). */}}
{{- define "tranche.podSettings" -}}
{{- $own := index . 1 -}}
{{- $nodes := dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64" -}}
{{- range $key, $value := $own.nodeSelector }}{{ $_ := set $nodes $key (toString $value) }}{{ end -}}
imagePullSecrets: {{ toJson (index . 0).Values.imagePullSecrets }}
nodeSelector: {{ toJson $nodes }}
tolerations: {{ toJson (concat ($own.tolerations | default list) (rest (rest .))) }}
priorityClassName: {{ $own.priorityClassName | quote }}
enableServiceLinks: false
{{- end }}

{{/* Takes (list $ VALUES_OF_THE_COMPONENT), and perhaps a liveness probe. */}}
{{- define "tranche.containerSettings" -}}
{{- $root := index . 0 -}}
{{- $tag := $root.Values.image.tag | default $root.Chart.AppVersion -}}
image: {{ printf "%s:%s" $root.Values.image.repository (toJson $tag | trimAll "\"") | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
resources: {{ toJson (index . 1).resources }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {port: health, path: /livez}
  periodSeconds: 1
  failureThreshold: 120
{{- if gt (len .) 2 }}
livenessProbe: {{ toJson (index . 2) }}
{{- else }}
livenessProbe:
  httpGet: {port: health, path: /livez}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
readinessProbe:
  httpGet: {port: health, path: /readyz}
  timeoutSeconds: 5
  periodSeconds: 2
{{- end }}

{{- define "tranche.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* CEL: whether `key` is Tranche's, or an attempt at one. `names::is_ours` in api/ says the same. */}}
{{- define "tranche.isOurKey" -}}
key.matches('(?i)^(([^/]*[.])?tranche[.]dev(/|$)|gpu-memory[.]tranche|tranche.*gpu-mem)')
{{- end }}

{{/*
CEL: whether `key` may be a size whose domain has a slip in it, which leaves one end of the domain whole.
`near_misses` in api/ decides.
*/}}
{{- define "tranche.isNearKey" -}}
{{- $domain := "(tranc[^/]{3,7}|[^/]{5,7}e[.]dev)" -}}
key.matches('(?i)^({{ $domain }}/gpu|gpu-memory[.]{{ $domain }}/)')
{{- end }}

{{/* CEL: whether `key` gives the size of a pool, as `names::is_size` says. */}}
{{- define "tranche.isSizeKey" -}}
(key == 'tranche.dev/gpu-memory' || key.startsWith('gpu-memory.tranche.dev/'))
{{- end }}

{{/* CEL: whether a pod or a template mentions Tranche, or a peer that is on. Takes (list $ POD). */}}
{{- define "tranche.isOurPod" -}}
{{- $pod := index . 1 -}}
{{- $ours := include "tranche.isOurKey" . -}}
[{{ $pod }}.?metadata.?annotations.orValue({}), {{ $pod }}.?metadata.?labels.orValue({})].exists(all, all.exists(key, {{ $ours }}))
|| {{ $pod }}.?metadata.?annotations.orValue({}).exists(key, {{ include "tranche.isNearKey" . }})
|| {{ include "tranche.hasResource" (list $pod $ours) }}
{{- include "tranche.isPeerPod" . }}
{{- end }}

{{/* CEL: "|| ..." for each peer that is on, if the pod or template is one of its own. Takes (list $ POD). */}}
{{- define "tranche.isPeerPod" -}}
{{- $peers := (index . 0).Values.peers -}}
{{- $pod := index . 1 -}}
{{- $resources := list -}}
{{- $annotations := list -}}
{{- if $peers.hami -}}
{{- $resources = append $resources (print "nvidia[.]com/(gpumem|gpucores|priority" (ternary "|gpu$" "" $peers.hamiBareGpus) ")") -}}
{{- $annotations = append $annotations "hami[.]io/|nvidia[.]com/((no)?use-gpu|numa-bind|vgpu-mode)" -}}
{{- end -}}
{{- if $peers.kai }}{{ $annotations = append $annotations "gpu-(memory|fraction)$|nvidia[.]com/container[.]" }}{{ end -}}
{{- if $peers.volcano }}{{ $resources = append $resources "volcano[.]sh/vgpu-" }}{{ end -}}
{{- if $peers.aliyun }}{{ $resources = append $resources "aliyun[.]com/gpu-" }}{{ end -}}
{{- with $annotations }}
|| {{ $pod }}.?metadata.?annotations.orValue({}).exists(key, key.matches('^({{ join "|" . }})'))
{{- end }}
{{- with $resources }}
|| {{ include "tranche.hasResource" (list $pod (printf "key.matches('^(%s)')" (join "|" .))) }}
{{- end }}
{{- end }}

{{/* CEL: whether a container asks for a resource `key` that passes a test. Takes (list POD TEST). */}}
{{- define "tranche.hasResource" -}}
[{{ first . }}.?spec.?containers.orValue([]), {{ first . }}.?spec.?initContainers.orValue([])].exists(list, list.exists(c,
[c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(all, all.exists(key, {{ last . }}))))
{{- end }}

{{/* Takes (list $ PATH). The operator, or cert-manager, fills in the caBundle. */}}
{{- define "tranche.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
clientConfig:
  service: {name: tranche, namespace: {{ (index . 0).Release.Namespace | quote }}, path: {{ index . 1 }}}
{{- end }}

{{/* Takes (list $ KIND ROLE ACCOUNT). */}}
{{- define "tranche.binding" -}}
{{- $root := index . 0 -}}
{{- $kind := index . 1 -}}
{{- $role := index . 2 -}}
{{- $name := $role | replace "system:" "tranche-" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "tranche.metadata" (eq $kind "Role" | ternary (list $root $name true) (list $root $name)) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $role | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 3 }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}

{{/* Takes (list $ POLICY). */}}
{{- define "tranche.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "tranche.metadata" . }}
spec:
  policyName: {{ index . 1 }}
  validationActions: [Deny]
{{- end }}
