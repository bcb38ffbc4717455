{{/*
CEL expressions for the webhooks' matchConditions and for the admission policies.
Those that test a key expect a CEL variable called `key`.
*/}}

{{/* Whether the key is Tranche's, or looks like an attempt at one. It matches `is_ours` in common/api/src/names.rs. */}}
{{- define "tranche.cel.isOurKey" -}}
key.matches('(?i)^(([^/]*[.])?tranche[.]dev(/|$)|gpu-memory[.]tranche|tranche.*gpu-mem)')
{{- end }}

{{/*
Whether the key may be a size with one typo in its domain, which leaves one end of the domain intact.
This only gets the pod sent to the webhook, where `near_misses` in common/api decides.
*/}}
{{- define "tranche.cel.isNearKey" -}}
{{- $domain := "(tranc[^/]{3,7}|[^/]{5,7}e[.]dev)" -}}
key.matches('(?i)^({{ $domain }}/gpu|gpu-memory[.]{{ $domain }}/)')
{{- end }}

{{/* Whether the key can change on a running pod. It matches `is_resizable` in common/api/src/names.rs. */}}
{{- define "tranche.cel.isResizableKey" -}}
(key in ['tranche.dev/gpu-memory', 'tranche.dev/gpu-memory-limit', 'tranche.dev/compute-weight', 'tranche.dev/compute-limit'] || key.startsWith('gpu-memory.tranche.dev/') || key.startsWith('gpu-memory-limit.tranche.dev/'))
{{- end }}

{{/* Whether Tranche chooses a pod's cards. It matches `is_placed_by_tranche` in common/api. Takes the pod. */}}
{{- define "tranche.cel.isPlacedByTranche" -}}
({{ . }}.spec.schedulerName == 'tranche' || 'tranche.dev/own-scheduler' in {{ . }}.metadata.?labels.orValue({}))
{{- end }}

{{/* Whether a container asks for a resource whose name, as `key`, passes a test. Takes "pod" and "test". */}}
{{- define "tranche.cel.hasResource" -}}
[{{ .pod }}.?spec.?containers.orValue([]), {{ .pod }}.?spec.?initContainers.orValue([])].exists(list, list.exists(c,
[c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(all, all.exists(key, {{ .test }}))))
{{- end }}

{{/* Whether a pod or a template mentions Tranche, or a project that is turned on under `peers`. Takes "root" and "pod". */}}
{{- define "tranche.cel.isOurPod" -}}
{{- $isOurKey := include "tranche.cel.isOurKey" . -}}
[{{ .pod }}.?metadata.?annotations.orValue({}), {{ .pod }}.?metadata.?labels.orValue({})].exists(all, all.exists(key, {{ $isOurKey }}))
|| {{ .pod }}.?metadata.?annotations.orValue({}).exists(key, {{ include "tranche.cel.isNearKey" . }})
|| {{ include "tranche.cel.hasResource" (dict "pod" .pod "test" $isOurKey) }}
{{- include "tranche.cel.orIsPeerPod" . }}
{{- end }}

{{/* The "|| ..." clauses of isOurPod for the projects that are turned on. Takes "root" and "pod". */}}
{{- define "tranche.cel.orIsPeerPod" -}}
{{- $peers := .root.Values.peers -}}
{{- $resources := list -}}
{{- $annotations := list -}}
{{- if $peers.hami -}}
  {{- $bareGpus := ternary "|gpu$" "" $peers.hamiBareGpus -}}
  {{- $resources = append $resources (printf "nvidia[.]com/(gpumem|gpucores|priority%s)" $bareGpus) -}}
  {{- $annotations = append $annotations "hami[.]io/|nvidia[.]com/((no)?use-gpu|numa-bind|vgpu-mode)" -}}
{{- end -}}
{{- if $peers.kai -}}
  {{- $annotations = append $annotations "gpu-(memory|fraction)$|(nvidia[.]com|kai[.]scheduler)/container[.]" -}}
{{- end -}}
{{- if $peers.volcano -}}
  {{- $resources = append $resources "volcano[.]sh/vgpu-" -}}
{{- end -}}
{{- if $peers.aliyun -}}
  {{- $resources = append $resources "aliyun[.]com/gpu-" -}}
{{- end -}}
{{- if $annotations }}
|| {{ .pod }}.?metadata.?annotations.orValue({}).exists(key, key.matches('^({{ join "|" $annotations }})'))
{{- end }}
{{- if $resources }}
|| {{ include "tranche.cel.hasResource" (dict "pod" .pod "test" (printf "key.matches('^(%s)')" (join "|" $resources))) }}
{{- end }}
{{- end }}

{{/* The keys whose values differ between two optional maps. Takes "new" and "old". */}}
{{- define "tranche.cel.differingKeys" -}}
{{- $new := printf "dyn(%s.orValue({}))" .new -}}
{{- $old := printf "dyn(%s.orValue({}))" .old -}}
({{ $new }}.filter(key, {{ $new }}[?key] != {{ $old }}[?key]) + {{ $old }}.filter(key, !(key in {{ $new }})))
{{- end }}

{{/* The keys that an update changes in one of the object's maps. Takes the map's path. */}}
{{- define "tranche.cel.changedKeys" -}}
{{ include "tranche.cel.differingKeys" (dict "new" (print "object.?" .) "old" (print "oldObject.?" .)) }}
{{- end }}

{{/* The items that an update adds to, or removes from, one of the object's lists. Takes the list's path. */}}
{{- define "tranche.cel.changedItems" -}}
{{- $new := printf "object.?%s.orValue([])" . -}}
{{- $old := printf "oldObject.?%s.orValue([])" . -}}
{{ $new }}.filter(item, !(item in {{ $old }})) + {{ $old }}.filter(item, !(item in {{ $new }}))
{{- end }}
