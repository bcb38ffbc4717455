# Whoever can view a namespace can read its quotas. Even its admins and editors cannot change them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-view
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [tranche.dev], resources: [gpumemoryquotas], verbs: [get, list, watch]}
---
# Bind this to users who should see cards and their usage in `tranche top`. It reveals every team's pod names.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-observer
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
rules:
  - {apiGroups: [tranche.dev], resources: [gpunodes], verbs: [get, list, watch]}
