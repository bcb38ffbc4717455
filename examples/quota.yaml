# The pods of this namespace can book half of the cluster's GPU memory.
apiVersion: tranche.dev/v1alpha1
kind: GpuMemoryQuota
metadata:
  name: team
spec:
  limit: 50%
