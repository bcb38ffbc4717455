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
    - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
  # The schedulers that a pod with a share may name; Tranche's takes their place. A leading * stands
  # for any text. These are JupyterHub's and GKE's.
  replaceSchedulers: ["*user-scheduler", gke.io/optimize-utilization-scheduler]

jobs:
  # Writes tranche.dev/slices into the templates of new Jobs, for Kueue to count.
  writeSlices: false

autoscaler:
  # Turn this on under Cluster Autoscaler or Karpenter. See docs/integrations.md.
  enabled: false

# The projects whose manifests run unchanged. See docs/peers.md.
peers:
  hami: false
  kai: false
  volcano: false
  aliyun: false
  # Whether nvidia.com/gpu alone asks for all of a shared card. Turn it off if NVIDIA's plugin still
  # hands out whole cards.
  hamiBareGpus: true
  # These must be what the peer was set to, because its manifests do not say.
  hamiMemoryFactor: 1
  volcanoMemoryFactor: 1
  aliyunMemoryUnit: GiB

enforcement:
  # Managed (unified) memory: charged in full, or exempt. It applies to pods that start afterwards.
  managedMemory: charged
  # Whether to delete a pod that stays over its booking, or that has no share and stays on memory that
  # others have booked. If false they are only reported.
  evict: true

# The node agent and device plugin. It is privileged, and sees the node's files and processes.
node:
  # How cards and driver reach a container: auto, mounts, toolkit or cdi. See docs/install.md.
  injection: auto
  # The folder under which the NVIDIA driver is installed. Empty means the usual places.
  driverRoot: ""
  # The cards to share on each node, by index or UUID. Empty means all that no other plugin offers.
  # A node's annotation tranche.dev/cards overrides it.
  cards: []
  # What to keep back from pods on each card: an amount such as 1Gi, or a fraction such as 5%.
  # A node's annotation tranche.dev/reserve overrides it.
  reserve: "0"
  # The kubelet's --root-dir. Empty means the usual places.
  kubeletDir: ""
  # Where pools and the guard are kept on the node: a new or empty folder, since the agent refuses one
  # that holds anything else. It must be on a shared mount, as under systemd, and not noexec. It must
  # not change while pods have shares.
  stateDir: /var/lib/tranche
  # The nodes whose cards are shared.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# The webhook, the extender and the quota controller.
operator:
  # All serve the webhook; one places pods.
  replicas: 2
  # Whether pods with shares are evicted from a node whose driver NVIDIA's GPU Operator is upgrading.
  evictForDriverUpgrade: true
  # As in the GPU Operator's own gpuPodDeletion, these pods are evicted only if you say so. Otherwise
  # they get an event, and the upgrade waits for them.
  driverUpgrade:
    # Pods with no controller, which nothing replaces.
    force: false
    # Pods with an emptyDir volume, whose data is lost.
    deleteEmptyDir: false
  # How long a card is Unhealthy or Lost before its Deployment and StatefulSet pods are evicted.
  evictFromFailedCardAfter: 6m
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# The stock kube-scheduler that runs beside each operator.
scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # Empty means the cluster's version, less any vendor's suffix. For `helm template`, see docs/install.md.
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
  # Has cert-manager issue the certificate instead.
  certManager:
    enabled: false
    # An issuer of yours, as {kind: ClusterIssuer, name: ...}, which must fill in ca.crt. Empty makes one.
    issuerRef: {}

# See docs/operations.md. The labels are those by which your Prometheus or Grafana picks such objects.
monitoring:
  # These two need the Prometheus Operator.
  serviceMonitors:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap, for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
