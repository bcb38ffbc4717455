apiVersion: v1
kind: ServiceAccount
metadata:
  name: tranche-node
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-node
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
rules:
  # nodes/pods is the kubelet's list of its own pods.
  - {apiGroups: [""], resources: [nodes, nodes/pods], verbs: [get]}
  # The agent watches its own node and that node's pods. RBAC cannot limit a list to one node.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [tranche.dev], resources: [gpunodes], verbs: [get, create]}
  - {apiGroups: [tranche.dev], resources: [gpunodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # To leave alone the cards that another DRA driver offers, and with delivery: dra, to publish its own slots.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch{{ if eq (toString .Values.delivery) "dra" }}, create, patch{{ end }}]}
  # For OpenShift.
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  {{- if .Values.enforcement.evict }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tranche-node
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tranche-node}
subjects:
  - {kind: ServiceAccount, name: tranche-node, namespace: {{ .Release.Namespace | quote }}}
