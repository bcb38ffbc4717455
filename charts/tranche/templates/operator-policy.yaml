{{- /*
RBAC cannot restrict which fields are written. These policies narrow the operator's service account
to the fields that the operator and its scheduler write. In each, the variables hold what an update
changes.
*/}}

{{- /* A binding, and its policy up to the matchConstraints. Takes "root" and "subject". */}}
{{- define "tranche.operatorPolicy" }}
{{- $name := print "tranche-operator-" .subject }}
---
{{ include "tranche.policyBinding" (dict "root" .root "name" $name) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "tranche.labels" .root | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: the-operator
      expression: request.userInfo.username == '{{ include "tranche.operatorUser" .root }}'
{{- end }}

{{- $sameMetadataButAnnotations := "object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?finalizers == oldObject.metadata.?finalizers && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences" }}
{{- $sameMetadata := print $sameMetadataButAnnotations " && object.metadata.?annotations == oldObject.metadata.?annotations" }}

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "pods") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE]}
  variables:
    - name: annotations
      expression: {{ include "tranche.cel.changedKeys" "metadata.?annotations" | quote }}
    - name: spec
      expression: {{ include "tranche.cel.changedKeys" "spec" | quote }}
    - name: status
      expression: {{ include "tranche.cel.changedKeys" "status" | quote }}
    - name: gates
      expression: {{ include "tranche.cel.changedItems" "spec.?schedulingGates" | quote }}
    - name: conditions
      expression: {{ include "tranche.cel.changedItems" "status.?conditions" | quote }}
  validations:
    - expression: >-
        {{ $sameMetadataButAnnotations }} && variables.annotations.all(key,
        key in ['tranche.dev/placement', 'tranche.dev/touched'] && {{ include "tranche.cel.isPlacedByTranche" "oldObject" }})
      message: Tranche's operator may change only its own annotations in a pod's metadata, and only on the pods that it schedules
      reason: Forbidden
    - expression: >-
        request.?subResource.orValue('') == 'status'
        || (variables.spec.all(key, key == 'schedulingGates') && variables.gates.all(gate, gate.name == 'tranche.dev/quota'))
      message: Tranche's operator may change a pod's spec only by removing its own scheduling gate
      reason: Forbidden
    # The scheduler writes these on the pods that it preempts too, which need not have a share.
    - expression: >-
        variables.status.all(key, key in ['conditions', 'nominatedNodeName'] || key.contains('ResourceClaimStatus')
        || (key == 'resourceClaimStatuses' && {{ include "tranche.cel.isPlacedByTranche" "oldObject" }}))
        && variables.conditions.all(condition,
        condition.type in ['PodScheduled', 'DisruptionTarget'] || condition.type.startsWith('tranche.dev/'))
      message: Tranche's operator may write only its own conditions, and the fields that a scheduler writes, in a pod's status
      reason: Forbidden

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "stand-ins") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  validations:
    # Other webhooks may add anything to a placeholder pod. That is harmless, because nothing will bind it.
    - expression: >-
        object.metadata.name.startsWith('stand-in-') && object.spec.schedulerName == 'tranche-stand-in'
        && object.spec.?nodeName.orValue('') == ''
      message: Tranche's operator may create only placeholder pods for the node autoscaler, which never run
      reason: Forbidden

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "bindings") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/binding, bindings], operations: [CREATE]}
  validations:
    - expression: request.namespace != '{{ .Release.Namespace }}' || !object.metadata.name.startsWith('stand-in-')
      message: Tranche's operator may not bind a placeholder pod to a node
      reason: Forbidden
    # A Binding's labels and annotations are copied to the pod. The API server adds the node's topology labels.
    - expression: >-
        [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].all(all, all.all(key,
        key in ['tranche.dev/placement', 'kubernetes.io/hostname'] || key.startsWith('topology.')))
      message: Tranche's operator may add only the tranche.dev/placement annotation when it binds a pod
      reason: Forbidden

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "nodes") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  variables:
    - name: annotations
      expression: {{ include "tranche.cel.changedKeys" "metadata.?annotations" | quote }}
    - name: status
      expression: {{ include "tranche.cel.changedKeys" "status" | quote }}
    - name: labels
      expression: {{ include "tranche.cel.changedKeys" "metadata.?labels" | quote }}
    - name: capacity
      expression: {{ include "tranche.cel.changedKeys" "status.?capacity" | quote }}
    - name: allocatable
      expression: {{ include "tranche.cel.changedKeys" "status.?allocatable" | quote }}
    - name: spec
      expression: {{ include "tranche.cel.changedKeys" "spec" | quote }}
    - name: taints
      expression: {{ include "tranche.cel.changedItems" "spec.?taints" | quote }}
  validations:
    - expression: >-
        object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && variables.labels.all(key, key.startsWith('no-room.tranche.dev/'))
        && variables.annotations.all(key, key in ['tranche.dev/scale-down-blocked',
        'cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt'])
        && variables.spec.all(key, key == 'taints') && variables.taints.all(taint,
        taint in object.spec.?taints.orValue([])
        ? taint.key == 'tranche.dev/contested' && taint.effect == 'NoSchedule'
        : taint.key in ['tranche.dev/contested', 'startup-taint.cluster-autoscaler.kubernetes.io/tranche'])
      message: Tranche's operator may change only its own taints and labels on a node, and the annotations that keep it from scale-down
      reason: Forbidden
    - expression: >-
        variables.status.all(key, key in ['capacity', 'allocatable'])
        && [variables.capacity, variables.allocatable].all(keys, keys.all(key, key in ['microsoft.com/directx', 'tranche.dev/claimed-slices']))
      message: Tranche's operator may change only the resources microsoft.com/directx and tranche.dev/claimed-slices in a node's status
      reason: Forbidden

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "gpunodes") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [tranche.dev], apiVersions: ["*"], resources: [gpunodes/status], operations: [UPDATE]}
  variables:
    - name: status
      expression: {{ include "tranche.cel.changedKeys" "status" | quote }}
    - name: conditions
      expression: {{ include "tranche.cel.changedItems" "status.?conditions" | quote }}
  validations:
    - expression: >-
        variables.status.all(key, key == 'conditions') && variables.conditions.all(condition,
        condition.type == 'Ready' && (condition.status == 'False' || !(condition in object.status.?conditions.orValue([]))))
      message: Tranche's operator may change a GpuNode only to mark it as not ready
      reason: Forbidden

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "webhooks") }}
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [UPDATE]
  validations:
    # If the operator could redirect a webhook or widen its rules, it could change any object.
    - expression: >-
        {{ $sameMetadata }} && object.?webhooks.orValue([]).map(hook, hook.name) == oldObject.webhooks.map(hook, hook.name)
        && object.webhooks.all(hook, oldObject.webhooks.all(old, old.name != hook.name
        || (hook.clientConfig.?service == old.clientConfig.?service && hook.clientConfig.?url == old.clientConfig.?url
        && {{ include "tranche.cel.differingKeys" (dict "new" "optional.of(hook)" "old" "optional.of(old)") }}.all(key, key == 'clientConfig'))))
      message: Tranche's operator may change only the caBundle of its webhooks
      reason: Forbidden

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "own-objects") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases, leasecandidates], operations: [CREATE, UPDATE, DELETE]}
  validations:
    # A Secret of another type could be filled with another account's token.
    - expression: >-
        request.namespace == '{{ .Release.Namespace }}' && request.name == 'tranche'
        && (request.resource.resource == 'leases' || dyn(object).?type.orValue('') == 'Opaque')
      message: Tranche's operator may write only its own Lease and its own Secret
      reason: Forbidden

{{- include "tranche.operatorPolicy" (dict "root" $ "subject" "volumes") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes, persistentvolumeclaims], operations: [UPDATE]}
  variables:
    - name: annotations
      expression: {{ include "tranche.cel.changedKeys" "metadata.?annotations" | quote }}
    - name: spec
      expression: {{ include "tranche.cel.changedKeys" "spec" | quote }}
  validations:
    - expression: >-
        {{ $sameMetadataButAnnotations }}
        && variables.annotations.all(key, key in ['volume.kubernetes.io/selected-node', 'pv.kubernetes.io/bound-by-controller'])
        && variables.spec.all(key, key == 'claimRef' && dyn(oldObject.spec).?claimRef.?uid.orValue('') == '')
      message: Tranche's scheduler may only choose a free volume, or a node, for a PersistentVolumeClaim
      reason: Forbidden
