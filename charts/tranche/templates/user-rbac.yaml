# Whoever can view a namespace can read its quotas. Even its admins and editors cannot change them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-view
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [tranche.dev], resources: [gpumemoryquotas, appliedgpumemoryquotas], verbs: [get, list, watch]}
---
# Every user can read how much is free on the emptiest card. That names no node, pod or team.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-availability
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
rules:
  - {apiGroups: [tranche.dev], resources: [gpuavailabilities], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tranche-availability
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tranche-availability}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
# Bind this to users who should see cards and every team's quota in `tranche top`. It reveals every team's pod names.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-observer
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
rules:
  - {apiGroups: [tranche.dev], resources: [gpunodes, clustergpumemoryquotas], verbs: [get, list, watch]}
