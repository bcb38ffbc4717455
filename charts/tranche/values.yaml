# The image of both the operator and the node agent.
image:
  # `make push` sets this to your registry in the chart that it uploads.
  repository: localhost/tranche
  # If empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
# Secrets for a private registry, each written as {name: ...}.
imagePullSecrets: []

# Labels to add to every object and pod of the chart, except the CRDs.
commonLabels: {}

# How much the operator and the agent log: error, warn, info or debug.
logLevel: info

# Defaults for pods that ask for a share of a GPU. docs/concepts.md explains the terms in this file.
pods:
  # The allocator of a pod without the annotation tranche.dev/allocator. With native, each framework
  # uses its own allocator. With shared, they all use Tranche's. See docs/allocator.md.
  allocator: native
  # How to choose a card (GPU) for a pod without the annotation tranche.dev/policy. pack chooses the
  # fullest card that has room, and spread chooses the emptiest.
  policy: pack
  # Tolerations to add to each such pod. GPU nodes are usually tainted, and Kubernetes adds a
  # toleration automatically only to pods that request nvidia.com/gpu.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
  # If such a pod names one of these schedulers, Tranche's scheduler replaces it. A pod that names
  # any other custom scheduler is refused. A leading * matches any text. The defaults are JupyterHub's
  # scheduler and GKE's.
  replaceSchedulers: ["*user-scheduler", gke.io/optimize-utilization-scheduler]

jobs:
  # Whether to write the resource tranche.dev/slices into the pod templates of new Jobs, so that Kueue
  # can count their GPU memory.
  writeSlices: false

autoscaler:
  # Turn this on if you use Cluster Autoscaler or Karpenter. See docs/integrations.md.
  enabled: false

# Other GPU-sharing projects whose manifests Tranche should accept unchanged. See docs/peers.md.
peers:
  hami: false
  kai: false
  volcano: false
  aliyun: false
  # With hami on, whether a pod that requests only nvidia.com/gpu gets 100% of a shared card. Turn this
  # off if NVIDIA's device plugin still hands out whole cards in the cluster.
  hamiBareGpus: true
  # The unit of each project's memory resource. Manifests do not state it, so copy the setting that the
  # project had. A factor is the number of MiB in one unit.
  hamiMemoryFactor: 1
  volcanoMemoryFactor: 1
  aliyunMemoryUnit: GiB

enforcement:
  # Whether CUDA managed (unified) memory counts against a pod's limit: charged counts it in full, and
  # exempt does not count it. A change affects only the pods that start afterwards.
  managedMemory: charged
  # Whether to delete a pod that keeps using more GPU memory than it has booked, or that has no share
  # and keeps using memory that other pods have booked. If false, such pods are only reported.
  evict: true
  # Whether to also set NVIDIA's own limit on each pod's cgroups, from driver 615. This is experimental,
  # and can limit the wrong pod. See docs/enforcement.md.
  driverLimit: false

# The node agent, which includes the device plugin. It runs privileged, and can see the node's files
# and processes.
node:
  # How a container is given its cards and the driver's files: auto, mounts, toolkit or cdi.
  # See docs/install.md.
  injection: auto
  # The directory under which the NVIDIA driver is installed. If empty, the usual places are searched.
  driverRoot: ""
  # The cards to share on each node, by index or UUID. If empty, every card that no other device
  # plugin offers is shared. The node annotation tranche.dev/cards overrides this.
  cards: []
  # The memory on each card that pods cannot book: an amount such as 1Gi, or a fraction such as 5%.
  # The node annotation tranche.dev/reserve overrides this.
  reserve: "0"
  # The kubelet's --root-dir. If empty, the usual places are searched.
  kubeletDir: ""
  # The directory on each node where the agent keeps the files that enforce limits. It must be new or
  # empty, because the agent refuses one that holds anything else. Its mount must have shared
  # propagation, as it does under systemd. If it is noexec, the agent mounts this directory on itself
  # with exec. Do not change this while any pod has a share.
  stateDir: /var/lib/tranche
  # The nodes that run the agent, and so share their cards. If empty, all Linux amd64 nodes do.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
  # A Kubernetes affinity for the agent's pods, which can narrow those nodes further.
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  # How agents are replaced: RollingUpdate or OnDelete. A node starts no new pod with a share while its
  # agent is being replaced.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# The operator, which runs the admission webhook, the scheduler extender and the quota controller.
operator:
  # Every replica serves the webhook, and the leader places pods.
  replicas: 2
  # Whether to evict pods with shares from a node while NVIDIA's GPU Operator upgrades its driver.
  evictForDriverUpgrade: true
  # Whether that includes the pods below, as in the GPU Operator's own gpuPodDeletion settings. A pod
  # that is not evicted gets an event, and the upgrade waits for it.
  driverUpgrade:
    # Evict pods that have no controller, although nothing will replace them.
    force: false
    # Evict pods that have an emptyDir volume, although its data will be lost.
    deleteEmptyDir: false
  # How long a card must be Unhealthy or Lost before the Deployment and StatefulSet pods on it are evicted.
  evictFromFailedCardAfter: 6m
  nodeSelector: {}
  tolerations: []
  # A Kubernetes affinity for the operator's pods. If this is set, and a drain leaves every replica on
  # one node, the operator does not move them apart again.
  affinity: {}
  # The replicas are always spread over nodes. These constraints are added to that, for example
  # {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}. One with
  # no labelSelector selects the operator's pods.
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  # How replicas are replaced. While none is ready, no pod with a share can be created.
  updateStrategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 25%
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# The unmodified kube-scheduler that runs in each operator pod.
scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # If empty, the cluster's Kubernetes version is used, without any vendor suffix. If you use
    # `helm template`, see docs/install.md.
    tag: ""
  # The most requests per second that it sends to the API server, for events and conditions. This does
  # not limit binds, which the operator sends.
  qps: 50
  resources:
    requests: {cpu: 50m, memory: 128Mi}

webhook:
  # The port on which the webhook listens. In a private cluster, the firewall often lets the control
  # plane reach nodes only on 10250.
  port: 10250
  # How long each TLS certificate is valid, from 20s to 3650days. The operator renews it halfway through.
  certificateLifetime: 90days
  # Have cert-manager issue the certificate instead of the operator.
  certManager:
    enabled: false
    # Your own issuer, written as {kind: ClusterIssuer, name: ...}. It must fill in ca.crt. If empty,
    # the chart creates an issuer.
    issuerRef: {}

# See docs/monitoring.md. Set each `labels` to those by which your Prometheus or Grafana selects objects.
monitoring:
  # serviceMonitors and alerts need the Prometheus Operator.
  serviceMonitors:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap that holds a dashboard, for Grafana's sidecar to load.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
