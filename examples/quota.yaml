# The pods of this namespace can count on 40 GiB, and borrow up to half of the cluster's GPU memory.
apiVersion: tranche.dev/v1alpha1
kind: GpuMemoryQuota
metadata:
  name: team
spec:
  limit: 50%
  guaranteed: 40Gi
  perPod: {default: 4Gi, max: 40Gi}
---
# Its batch jobs get at most a tenth of the H100s.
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
