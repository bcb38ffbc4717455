apiVersion: v1
kind: ServiceAccount
metadata:
  name: tranche-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-operator
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
rules:
  # The role system:kube-scheduler, bound below, adds reading pods, nodes and disruption budgets,
  # binding pods, and writing conditions and events. operator-policy.yaml narrows all of the writes.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # For Tranche's taints, and for what it tells node autoscalers.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  - {apiGroups: [tranche.dev], resources: [gpunodes, gpumemoryquotas, clustergpumemoryquotas], verbs: [list, watch]}
  - {apiGroups: [tranche.dev], resources: [gpunodes/status, gpumemoryquotas/status, clustergpumemoryquotas/status], verbs: [patch]}
  # Cluster quotas select namespaces by their labels.
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  # These two only report, and nothing is enforced by them.
  - {apiGroups: [tranche.dev], resources: [appliedgpumemoryquotas], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [tranche.dev], resources: [gpuavailabilities], resourceNames: [cluster], verbs: [create, patch]}
  # For pods that were created with delivery: dra.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], resourceNames: [tranche], verbs: [create, patch]}
  # To count resized pods against a ResourceQuota on slices.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [tranche]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tranche-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
rules:
  # The operator restores a deleted Secret by server-side apply, because RBAC cannot limit a plain
  # create to one name.
  - {apiGroups: [""], resources: [secrets], resourceNames: [tranche], verbs: [get, update, create, patch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [tranche-tls], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [tranche], verbs: [get, list, watch, update]}
  # For OpenShift, where these allow a fixed user ID, and the nodes' network.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [nonroot-v2{{ if .Values.webhook.hostNetwork }}, privileged{{ end }}]
    verbs: [use]
  {{- if .Values.autoscaler.enabled }}
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tranche-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tranche-operator}
subjects:
  - {kind: ServiceAccount, name: tranche-operator, namespace: {{ .Release.Namespace | quote }}}
{{- range $role := list "tranche-operator" "system:kube-scheduler" "system:volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role | replace "system:" "tranche-" }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: tranche-operator, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
