{{- /* RBAC cannot say which fields. These narrow the operator's account to what it and its scheduler write. */}}

{{- /* Takes (list $ NAME), and is followed by the resource rules. */}}
{{- define "tranche.operatorPolicy" }}
{{- $root := first . }}
{{- $name := print "tranche-operator-" (last .) }}
---
{{ include "tranche.policyBinding" (list $root $name) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "tranche.metadata" (list $root $name) }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ $root.Release.Namespace }}:tranche-operator'
  matchConstraints:
    resourceRules:
{{- end }}

{{- /* CEL: the keys whose values differ between two versions of a map. Takes (list NEW OLD). */}}
{{- define "tranche.changedKeys" -}}
{{- $new := printf "dyn(%s.orValue({}))" (first .) }}
{{- $old := printf "dyn(%s.orValue({}))" (last .) -}}
({{ $new }}.filter(key, {{ $new }}[?key] != {{ $old }}[?key]) + {{ $old }}.filter(key, !(key in {{ $new }})))
{{- end }}

{{- /* A variable that holds the changed keys of one of the object's maps. Takes (list NAME PATH). */}}
{{- define "tranche.changed" -}}
- name: {{ first . }}
  expression: {{ include "tranche.changedKeys" (list (print "object.?" (last .)) (print "oldObject.?" (last .))) | quote }}
{{- end }}

{{- /* A variable that holds the items that one of the object's lists has gained or lost. Takes the same. */}}
{{- define "tranche.changedItems" -}}
{{- $new := printf "object.?%s.orValue([])" (last .) }}
{{- $old := printf "oldObject.?%s.orValue([])" (last .) -}}
- name: {{ first . }}
  expression: {{ printf "%s.filter(item, !(item in %s)) + %s.filter(item, !(item in %s))" $new $old $old $new | quote }}
{{- end }}

{{- $unowned := "object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?finalizers == oldObject.metadata.?finalizers && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences" }}
{{- $unmarked := print $unowned " && object.metadata.?annotations == oldObject.metadata.?annotations" }}

{{- include "tranche.operatorPolicy" (list . "pods") }}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE]}
  variables:
    {{- include "tranche.changed" (list "annotations" "metadata.?annotations") | nindent 4 }}
    {{- include "tranche.changed" (list "spec" "spec") | nindent 4 }}
    {{- include "tranche.changed" (list "status" "status") | nindent 4 }}
    {{- include "tranche.changedItems" (list "gates" "spec.?schedulingGates") | nindent 4 }}
    {{- include "tranche.changedItems" (list "conditions" "status.?conditions") | nindent 4 }}
  validations:
    - expression: >-
        {{ $unowned }} && variables.annotations.all(key,
        key in ['tranche.dev/placement', 'tranche.dev/touched'] && oldObject.spec.schedulerName == 'tranche')
      message: the operator may change only its own annotations in a pod's metadata, on the pods that it places
      reason: Forbidden
    - expression: >-
        request.?subResource.orValue('') == 'status'
        || (variables.spec.all(key, key == 'schedulingGates') && variables.gates.all(gate, gate.name == 'tranche.dev/quota'))
      message: the operator may only remove its own gate from a pod's spec
      reason: Forbidden
    # The scheduler writes these on the pods that it preempts too, which may be anyone's.
    - expression: >-
        variables.status.all(key, key in ['conditions', 'nominatedNodeName'] || key.contains('ResourceClaimStatus'))
        && variables.conditions.all(condition,
        condition.type in ['PodScheduled', 'DisruptionTarget'] || condition.type.startsWith('tranche.dev/'))
      message: the operator may write only what a scheduler does, and its own conditions, in a pod's status
      reason: Forbidden

{{- include "tranche.operatorPolicy" (list . "stand-ins") }}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  validations:
    # Others' webhooks may add anything to such a pod. It is harmless because nothing will bind it.
    - expression: >-
        object.metadata.name.startsWith('stand-in-') && object.spec.schedulerName == 'tranche-stand-in'
        && object.spec.?nodeName.orValue('') == ''
      message: the operator may create only stand-ins, which never run
      reason: Forbidden

{{- include "tranche.operatorPolicy" (list . "bindings") }}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/binding, bindings], operations: [CREATE]}
  validations:
    - expression: request.namespace != '{{ .Release.Namespace }}' || !object.metadata.name.startsWith('stand-in-')
      message: the operator may not bind a stand-in
      reason: Forbidden
    # These are copied to the pod. The API server adds those of the node's topology.
    - expression: >-
        [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].all(all, all.all(key,
        key in ['tranche.dev/placement', 'kubernetes.io/hostname'] || key.startsWith('topology.')))
      message: the operator may put only a placement on a binding
      reason: Forbidden

{{- include "tranche.operatorPolicy" (list . "nodes") }}
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  variables:
    {{- include "tranche.changed" (list "spec" "spec") | nindent 4 }}
    {{- include "tranche.changedItems" (list "taints" "spec.?taints") | nindent 4 }}
  validations:
    - expression: >-
        {{ $unmarked }} && variables.spec.all(key, key == 'taints') && variables.taints.all(taint,
        taint in object.spec.?taints.orValue([])
        ? taint.key == 'tranche.dev/contested' && taint.effect == 'NoSchedule'
        : taint.key in ['tranche.dev/contested', 'startup-taint.cluster-autoscaler.kubernetes.io/tranche'])
      message: the operator may change only its own taints on a node
      reason: Forbidden

{{- include "tranche.operatorPolicy" (list . "gpunodes") }}
      - {apiGroups: [tranche.dev], apiVersions: ["*"], resources: [gpunodes/status], operations: [UPDATE]}
  variables:
    {{- include "tranche.changed" (list "status" "status") | nindent 4 }}
    {{- include "tranche.changedItems" (list "conditions" "status.?conditions") | nindent 4 }}
  validations:
    - expression: >-
        variables.status.all(key, key == 'conditions') && variables.conditions.all(condition,
        condition.type == 'Ready' && (condition.status == 'False' || !(condition in object.status.?conditions.orValue([]))))
      message: the operator may only say that a GpuNode is not ready
      reason: Forbidden

{{- include "tranche.operatorPolicy" (list . "webhooks") }}
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [UPDATE]
  validations:
    # A webhook that it could point elsewhere, or at more, could change any object.
    - expression: >-
        {{ $unmarked }} && object.?webhooks.orValue([]).map(hook, hook.name) == oldObject.webhooks.map(hook, hook.name)
        && object.webhooks.all(hook, oldObject.webhooks.all(old, old.name != hook.name
        || (hook.clientConfig.?service == old.clientConfig.?service && hook.clientConfig.?url == old.clientConfig.?url
        && {{ include "tranche.changedKeys" (list "optional.of(hook)" "optional.of(old)") }}.all(key, key == 'clientConfig'))))
      message: the operator may change only the caBundle of its webhooks
      reason: Forbidden

{{- include "tranche.operatorPolicy" (list . "own-objects") }}
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases, leasecandidates], operations: [CREATE, UPDATE, DELETE]}
  validations:
    # A Secret of another type could be filled with another account's token.
    - expression: >-
        request.namespace == '{{ .Release.Namespace }}' && request.name == 'tranche'
        && (request.resource.resource == 'leases' || dyn(object).?type.orValue('') == 'Opaque')
      message: the operator may write only its own Lease and its own Secret
      reason: Forbidden

{{- include "tranche.operatorPolicy" (list . "volumes") }}
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes, persistentvolumeclaims], operations: [UPDATE]}
  variables:
    {{- include "tranche.changed" (list "annotations" "metadata.?annotations") | nindent 4 }}
    {{- include "tranche.changed" (list "spec" "spec") | nindent 4 }}
  validations:
    - expression: >-
        {{ $unowned }}
        && variables.annotations.all(key, key in ['volume.kubernetes.io/selected-node', 'pv.kubernetes.io/bound-by-controller'])
        && variables.spec.all(key, key == 'claimRef' && dyn(oldObject.spec).?claimRef.?uid.orValue('') == '')
      message: the operator's scheduler may only choose a free volume, or a node, for a claim
      reason: Forbidden
