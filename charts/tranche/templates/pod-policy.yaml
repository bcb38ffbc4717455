# The node believes a pod's placement, so only the operator may write one. This needs no webhook.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "tranche.metadata" (list . "tranche") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status, pods/binding, bindings]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: not-the-operator
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:tranche-operator'
  variables:
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: changed
      expression: >-
        (variables.after.filter(key, {{ include "tranche.isOurKey" . }})
        + variables.before.filter(key, {{ include "tranche.isOurKey" . }}))
        .filter(key, key != 'tranche.dev/touched' && variables.after[?key] != variables.before[?key])
    # The webhook checks a new size, and sees no subresource.
    - name: fixed
      expression: >-
        request.kind.kind == 'Pod' && request.?subResource.orValue('') == ''
        ? variables.changed.filter(key, request.operation == 'UPDATE' && !{{ include "tranche.isSizeKey" . }})
        : variables.changed
  validations:
    - expression: "!('tranche.dev/placement' in variables.changed)"
      message: tranche.dev/placement is written by Tranche alone
      reason: Forbidden
    - expression: >-
        request.operation != 'CREATE' || request.kind.kind != 'Pod' || object.spec.schedulerName == 'tranche'
        || !variables.changed.exists(key, {{ include "tranche.isSizeKey" . }})
      message: >-
        a webhook that runs after Tranche's added this pod's share or changed its scheduler; give that
        webhook's configuration a name that sorts before tranche
    - expression: >-
        request.operation != 'CREATE' || request.kind.kind != 'Pod'
        || !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
        'tranche.dev/slices' in c.?resources.?limits.orValue({})
        && c.?volumeMounts.orValue([]).exists(mount, mount.mountPath == '/etc/ld.so.preload'))
      message: >-
        a webhook that runs after Tranche's mounted /etc/ld.so.preload, which would hide the pod's limit; give that
        webhook's configuration a name that sorts before tranche
    - expression: size(variables.fixed) == 0
      messageExpression: variables.fixed[0] + ' cannot be changed once the pod exists; create the pod again'
---
{{ include "tranche.policyBinding" (list . "tranche") }}
