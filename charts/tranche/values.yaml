# The one image of the operator and the node agent.
image:
  # `make push` writes your registry here in the chart that it uploads.
  repository: localhost/tranche
  # Empty means the chart's own version.
  tag: ""
  pullPolicy: IfNotPresent
# Secrets for a private registry, each as {name: ...}.
imagePullSecrets: []

# error, warn, info or debug.
logLevel: info

# Defaults for each pod that has a share.
pods:
  # For pods without the annotation tranche.dev/allocator: native, or shared. See docs/allocator.md.
  allocator: native
  # For pods without tranche.dev/policy: pack takes the fullest card with room, spread the emptiest.
  policy: pack
  # GPU nodes are usually tainted, and a share does not ask for nvidia.com/gpu.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

enforcement:
  # Managed (unified) memory: charged in full, or exempt. It applies to pods that start afterwards.
  managedMemory: charged
  # Whether a pod that stays over its booking for 10 s is deleted, or only reported.
  evict: true

# The node agent and device plugin. It is privileged, and sees the node's files and processes.
node:
  # How cards and driver reach a container: auto, mounts, toolkit or cdi. See docs/install.md.
  injection: auto
  # The folder under which the NVIDIA driver is installed. Empty means the usual places.
  driverRoot: ""
  # What to keep back from pods on each card: an amount such as 1Gi, or a fraction such as 5%.
  reserve: "0"
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # Where pools and the guard are kept on the node. It must not be mounted noexec, and must not
  # change while pods have shares.
  stateDir: /var/lib/tranche
  # The nodes whose cards are shared. Leave out those where another plugin hands out whole cards.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# The webhook, the extender and the quota controller.
operator:
  # All serve the webhook; one places pods.
  replicas: 2
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# The stock kube-scheduler that runs beside each operator.
scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # Empty means the cluster's version, less any vendor's suffix.
    tag: ""
  # Its requests a second to the API server, for events and conditions. Binds are not limited by it.
  qps: 50
  resources:
    requests: {cpu: 50m, memory: 128Mi}

webhook:
  # Private clusters often let the control plane reach nodes on this port only.
  port: 10250
  # How long each certificate lasts. The operator renews it halfway.
  certificateLifetime: 90days
