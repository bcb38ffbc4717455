# Confines each agent to its own node, which RBAC cannot express.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tranche-node
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE, DELETE]}
      - {apiGroups: [tranche.dev], apiVersions: ["*"], resources: [gpunodes, gpunodes/status], operations: [CREATE, UPDATE]}
      - {apiGroups: [events.k8s.io], apiVersions: [v1], resources: [events], operations: [CREATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE]}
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
        && ({{ include "tranche.cel.isPlacedByTranche" "oldObject" }}
        {{- if .Values.enforcement.evict }}
        || !(oldObject.spec.?priorityClassName.orValue('').startsWith('system-')
        || 'kubernetes.io/config.mirror' in oldObject.metadata.?annotations.orValue({})
        || oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet'))
        {{- end }})
        : request.resource.resource == 'events'
        ? object.?reportingInstance.orValue('') in variables.own && object.?reportingController.orValue('') == 'tranche.dev/node'
        : request.resource.resource == 'resourceslices'
        ? object.spec.?nodeName.orValue('') in variables.own && object.spec.driver == 'tranche.dev'
        : object.metadata.name in variables.own
      message: >-
        Tranche's node agent may change only its own GpuNode and ResourceSlice, and those pods on its node that it may evict, and must
        report its events under its own node's name
      reason: Forbidden
    # A write to pods/status can change metadata too, and labels decide which quotas and Services apply.
    - expression: >-
        request.resource.resource != 'pods' || object == null
        || (object.metadata.?labels == oldObject.metadata.?labels
        && {{ include "tranche.cel.changedKeys" "metadata.?annotations" }}.all(key, key == 'tranche.dev/touched')
        && object.metadata.?finalizers == oldObject.metadata.?finalizers)
      message: Tranche's node agent may change only a pod's status, not its metadata
      reason: Forbidden
---
{{ include "tranche.policyBinding" (dict "root" $ "name" "tranche-node") }}
