apiVersion: v1
kind: ServiceAccount
{{ include "tranche.metadata" (list . "tranche-node" true) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "tranche.metadata" (list . "tranche-node") }}
rules:
  # nodes/pods is the kubelet's list of its own pods.
  - {apiGroups: [""], resources: [nodes, nodes/pods], verbs: [get]}
  # It follows its own node's placements and annotations. RBAC cannot limit a list to one node.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [tranche.dev], resources: [gpunodes], verbs: [get, create]}
  - {apiGroups: [tranche.dev], resources: [gpunodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  {{- if .Values.enforcement.evict }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
---
{{ include "tranche.binding" (list . "ClusterRole" "tranche-node" "tranche-node") }}
---
# RBAC cannot say "on its own node".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "tranche.metadata" (list . "tranche-node") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE, DELETE]}
      - {apiGroups: [tranche.dev], apiVersions: ["*"], resources: [gpunodes, gpunodes/status], operations: [CREATE, UPDATE]}
      - {apiGroups: [events.k8s.io], apiVersions: [v1], resources: [events], operations: [CREATE]}
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:tranche-node'
  variables:
    - name: own
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
  validations:
    - expression: >-
        request.resource.resource == 'pods'
        ? oldObject.spec.?nodeName.orValue('') in variables.own
        && (oldObject.spec.schedulerName == 'tranche'
        {{- if .Values.enforcement.evict }}
        || !(oldObject.spec.?priorityClassName.orValue('').startsWith('system-')
        || 'kubernetes.io/config.mirror' in oldObject.metadata.?annotations.orValue({})
        || oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet'))
        {{- end }})
        : request.resource.resource == 'events'
        ? object.?reportingInstance.orValue('') in variables.own && object.?reportingController.orValue('') == 'tranche.dev/node'
        : object.metadata.name in variables.own
      message: an agent may change only its own GpuNode, and the pods on its node that it may evict, and must sign its events
      reason: Forbidden
    # A write to pods/status can carry these, and labels decide quotas and Services.
    - expression: >-
        request.resource.resource != 'pods' || object == null
        || (object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers)
      message: an agent may change only a pod's status
      reason: Forbidden
---
{{ include "tranche.policyBinding" (list . "tranche-node") }}
