apiVersion: v1
kind: ServiceAccount
{{ include "tranche.metadata" (list . "tranche-operator" true) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "tranche.metadata" (list . "tranche-operator") }}
rules:
  # Reading pods, nodes and budgets, binding, and writing conditions and events come with the
  # scheduler's own role below. operator-policy.yaml narrows the writes of both.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # For its two taints.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [tranche.dev], resources: [gpunodes, gpumemoryquotas], verbs: [list, watch]}
  - {apiGroups: [tranche.dev], resources: [gpunodes/status, gpumemoryquotas/status], verbs: [patch]}
  # To count what pods have been raised by against a ResourceQuota on slices.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [tranche]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "tranche.metadata" (list . "tranche-operator" true) }}
rules:
  # It puts the Secret back by server-side apply, which unlike a plain create can be held to one name.
  - {apiGroups: [""], resources: [secrets], resourceNames: [tranche], verbs: [get, update, create, patch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [tranche-tls], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [tranche], verbs: [get, list, watch, update]}
  {{- if .Values.autoscaler.enabled }}
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  {{- end }}
---
{{ include "tranche.binding" (list . "Role" "tranche-operator" "tranche-operator") }}
{{- range list "tranche-operator" "system:kube-scheduler" "system:volume-scheduler" }}
---
{{ include "tranche.binding" (list $ "ClusterRole" . "tranche-operator") }}
{{- end }}
