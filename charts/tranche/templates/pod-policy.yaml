# The agent trusts a pod's placement annotation, so only the operator may write it. This policy also
# keeps a pod's other Tranche annotations from changing, and works while the webhook is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tranche
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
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
      expression: request.userInfo.username != '{{ include "tranche.operatorUser" . }}'
  variables:
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: changed
      expression: >-
        (variables.after.filter(key, {{ include "tranche.cel.isOurKey" . }})
        + variables.before.filter(key, {{ include "tranche.cel.isOurKey" . }}))
        .filter(key, key != 'tranche.dev/touched' && variables.after[?key] != variables.before[?key])
    # The keys that have changed and must not. Sizes may change, except through a subresource, which
    # the webhook does not see.
    - name: fixed
      expression: >-
        request.kind.kind == 'Pod' && request.?subResource.orValue('') == ''
        ? variables.changed.filter(key, request.operation == 'UPDATE' && !{{ include "tranche.cel.isResizableKey" . }})
        {{- if .Values.pods.keepSchedulers }}
        {{- /* Some schedulers copy a pod's annotations to its Binding. */}}
        : request.kind.kind == 'Binding' ? []
        {{- end }}
        : variables.changed
  validations:
    - expression: "!('tranche.dev/placement' in variables.changed)"
      message: only Tranche's operator may write the annotation tranche.dev/placement
      reason: Forbidden
    - expression: >-
        request.operation != 'CREATE' || request.kind.kind != 'Pod' || {{ include "tranche.cel.isPlacedByTranche" "object" }}
        || !variables.changed.exists(key, {{ include "tranche.cel.isResizableKey" . }})
      message: >-
        a webhook that runs after Tranche's added this pod's share or changed its scheduler; give that
        webhook's configuration a name that sorts before tranche
    - expression: >-
        request.operation != 'CREATE' || request.kind.kind != 'Pod'
        || !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
        ['tranche.dev/slices', 'tranche.dev/claimed-slices'].exists(name, name in c.?resources.?limits.orValue({}))
        && c.?volumeMounts.orValue([]).exists(mount, mount.mountPath == '/etc/ld.so.preload'))
      message: >-
        a webhook that runs after Tranche's mounted /etc/ld.so.preload, which would turn off the pod's GPU memory
        limit; give that webhook's configuration a name that sorts before tranche
    # The operator finds such pods by this label, and would forget the booking of one that lost it.
    - expression: >-
        request.operation != 'UPDATE'
        || object.metadata.?labels[?'tranche.dev/own-scheduler'] == oldObject.metadata.?labels[?'tranche.dev/own-scheduler']
      message: the label tranche.dev/own-scheduler cannot be changed once the pod exists
    - expression: size(variables.fixed) == 0
      messageExpression: variables.fixed[0] + ' cannot be changed once the pod exists; create the pod again'
---
{{ include "tranche.policyBinding" (dict "root" $ "name" "tranche") }}
