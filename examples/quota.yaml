# The pods of this namespace are guaranteed 40 GiB. By borrowing idle memory, they can book up to half
# of the cluster's GPU memory.
apiVersion: tranche.dev/v1alpha1
kind: GpuMemoryQuota
metadata:
  name: team
spec:
  limit: 50%
  guaranteed: 40Gi
  perPod: {default: 4Gi, max: 40Gi}
---
# Both quotas apply. Pods with the label kind=batch can book at most a tenth of the H100s' memory.
apiVersion: tranche.dev/v1alpha1
kind: GpuMemoryQuota
metadata:
  name: batch-on-h100
spec:
  limit: 10%
  podSelector:
    matchLabels: {kind: batch}
  gpuSelector:
    models: [H100]
