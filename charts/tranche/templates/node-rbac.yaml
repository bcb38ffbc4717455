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
  - {apiGroups: [tranche.dev], resources: [gpunodes], verbs: [get, create]}
  - {apiGroups: [tranche.dev], resources: [gpunodes/status], verbs: [patch]}
---
{{ include "tranche.binding" (list . "ClusterRole" "tranche-node" "tranche-node") }}
