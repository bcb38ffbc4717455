# A team: every namespace with the label team=vision draws on one budget.
#
#   kubectl label namespace vision-dev vision-prod team=vision
apiVersion: tranche.dev/v1alpha1
kind: ClusterGpuMemoryQuota
metadata:
  name: vision
spec:
  namespaceSelector:
    matchLabels: {team: vision}
  # The team's pods may together book half of the cluster's GPU memory.
  limit: 50%
  # They can always get this much. Other teams borrow it while it is not booked.
  guaranteed: 20Gi
  # When teams wait for more than their guarantees, this one gets twice as much as one of weight 1.
  weight: 2
