# `make values` writes values.schema.json and docs/values.md from this file. scripts/chart-values
# explains the lines that start with @schema.

# The image of both the operator and the node agent.
# @schema required
image:
  # `make push` sets this to your registry in the chart that it uploads.
  # @schema required imageRepository
  repository: localhost/tranche
  # If empty, the chart's appVersion is used.
  # @schema imageTag
  tag: ""
  # Always, IfNotPresent or Never.
  # @schema required {enum: [Always, IfNotPresent, Never]}
  pullPolicy: IfNotPresent
# Secrets for a private registry, each written as {name: ...}.
# @schema pullSecrets
imagePullSecrets: []

# Labels to add to every object and pod of the chart, except the CRDs.
# @schema addedLabels
commonLabels: {}

# How much the operator and the agent log: error, warn, info or debug.
# @schema required {enum: [error, warn, info, debug]}
logLevel: info

# Defaults for pods that ask for a share of a GPU. docs/concepts.md explains the terms in this file.
# @schema required
pods:
  # The allocator of a pod without the annotation tranche.dev/allocator. With native, each framework
  # uses its own allocator. With shared, they all use Tranche's. See docs/allocator.md.
  # @schema required {enum: [native, shared]}
  allocator: native
  # How to choose a card (GPU) for a pod without the annotation tranche.dev/policy. pack chooses the
  # fullest card that has room, and spread chooses the emptiest. Pods that are elastic or have
  # a compute annotation are spread whatever this says.
  # @schema required {enum: [pack, binpack, spread]}
  policy: pack
  # Tolerations to add to each such pod. GPU nodes are usually tainted, and Kubernetes adds a
  # toleration automatically only to pods that request nvidia.com/gpu.
  # @schema tolerations
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
  # If such a pod names one of these schedulers, Tranche's scheduler replaces it. A pod that names
  # any other custom scheduler is refused. A leading * matches any text. The defaults are JupyterHub's
  # scheduler and GKE's.
  # @schema schedulerNames
  replaceSchedulers: ["*user-scheduler", gke.io/optimize-utilization-scheduler]
  # If such a pod names one of these schedulers, it keeps that scheduler, which may be default-scheduler.
  # This needs delivery: dra. See docs/schedulers.md.
  # @schema {type: array, items: {type: string, pattern: '^[a-z0-9][a-z0-9./-]*$', not: {const: tranche}}}
  keepSchedulers: []

# How a new pod gets its share from the node: device-plugin, or dra, with which pods survive a reboot.
# It can change while pods run. See docs/dra.md.
# @schema {enum: [device-plugin, dra]}
delivery: device-plugin

# The quota of each namespace that has no GpuMemoryQuota and is in no team, such as {limit: 16Gi}. It can
# have a limit, an elasticLimit, a perPod and a compute. If empty, such namespaces have no limit.
# See docs/teams.md.
# @schema defaultQuota
defaultQuota: {}

# For pods with the annotation tranche.dev/gpu-memory-limit. See docs/elastic.md.
elastic:
  # How many times a card's capacity the limits of its pods may add up to. Beyond that, no further
  # elastic pod is placed on it. With 1, a pod is placed only where all limits can be met at once.
  # @schema {type: number, minimum: 1, maximum: 100}
  maxOversubscription: 4
  # The least time for which a busy pod keeps a card while others wait for its memory.
  # @schema {type: integer, minimum: 1, maximum: 3600}
  turnSeconds: 30
  # How long there must be no room to wake a parked Deployment or StatefulSet pod before it is evicted.
  # @schema duration
  evictWithNoRoomAfter: 10m

# @schema required
jobs:
  # Whether to write the resource tranche.dev/slices into the pod templates of new Jobs, so that Kueue
  # can count their GPU memory.
  writeSlices: false

# @schema required
autoscaler:
  # Turn this on if you use Cluster Autoscaler or Karpenter. See docs/integrations.md.
  enabled: false

# Other GPU-sharing projects whose manifests Tranche should accept unchanged. See docs/peers.md.
# @schema required
peers:
  # Whether to accept HAMi's manifests.
  hami: false
  # Whether to accept KAI Scheduler's.
  kai: false
  # Whether to accept Volcano's.
  volcano: false
  # Whether to accept Aliyun's.
  aliyun: false
  # Whether HAMi's nvidia.com/gpucores and nvidia.com/priority, and Volcano's vgpu-cores, take effect.
  # If false, they are ignored with a warning.
  compute: false
  # With hami on, whether a pod that requests only nvidia.com/gpu gets 100% of a shared card. Turn this
  # off if NVIDIA's device plugin still hands out whole cards in the cluster.
  # @schema required
  hamiBareGpus: true
  # The MiB in one unit of nvidia.com/gpumem. Manifests do not state it, so copy HAMi's setting.
  # @schema required memoryFactor
  hamiMemoryFactor: 1
  # The MiB in one unit of volcano.sh/vgpu-memory, as Volcano was set up.
  # @schema required memoryFactor
  volcanoMemoryFactor: 1
  # The unit of aliyun.com/gpu-mem, as Aliyun's plugin was set up: GiB or MiB.
  # @schema required {enum: [GiB, MiB, Gi, Mi]}
  aliyunMemoryUnit: GiB

# @schema required
enforcement:
  # Whether CUDA managed (unified) memory counts against a pod's limit: charged counts it in full, and
  # exempt does not count it. A change affects only the pods that start afterwards.
  # @schema required {enum: [charged, exempt]}
  managedMemory: charged
  # Whether to delete a pod that keeps using more GPU memory than it has booked, or that has no share
  # and keeps using memory that other pods have booked. If false, such pods are only reported.
  # @schema required
  evict: true
  # Whether to also set NVIDIA's own limit on each pod's cgroup, from driver 615. This is experimental,
  # and can limit the wrong pod. See docs/enforcement.md.
  driverLimit: false

# The node agent, which includes the device plugin. It runs privileged, and can see the node's files
# and processes.
# @schema required
node:
  # How a container is given its cards and the driver's files: auto, cdi, toolkit or mounts.
  # See docs/install.md.
  # @schema required {enum: [auto, mounts, toolkit, cdi]}
  injection: auto
  # The directory under which the NVIDIA driver is installed. If empty, the usual places are searched.
  # @schema folderOrEmpty
  driverRoot: ""
  # The cards to share on each node, by index or UUID. If empty, every card that no other device
  # plugin offers is shared. The node annotation tranche.dev/cards overrides this.
  # @schema cards
  cards: []
  # The memory on each card that pods cannot book: an amount such as 1Gi, or a fraction such as 5%.
  # The node annotation tranche.dev/reserve overrides this.
  # @schema required reserve
  reserve: "0"
  # The kubelet's --root-dir. If empty, the usual places are searched.
  # @schema folderOrEmpty
  kubeletDir: ""
  # The directory on each node where the agent keeps the files that enforce limits. It must be new or
  # empty, because the agent refuses one that holds anything else. Its mount must have shared
  # propagation, as it does under systemd. If it is noexec, the agent mounts this directory on itself
  # with exec. Helm refuses to change this while any pod has a share.
  # @schema required stateDir
  stateDir: /var/lib/tranche
  # The nodes that run the agent, and so share their cards. If empty, all Linux amd64 nodes do.
  # @schema labels
  nodeSelector: {}
  # The tolerations of the agent's pods.
  # @schema tolerations
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
  # A Kubernetes affinity for the agent's pods, which can narrow those nodes further.
  # @schema affinity
  affinity: {}
  # Labels to add to the agent's pods.
  # @schema addedLabels
  podLabels: {}
  # Annotations to add to the agent's pods.
  # @schema annotations
  podAnnotations: {}
  # How agents are replaced: RollingUpdate or OnDelete. A node starts no new pod with a share while its
  # agent is being replaced.
  # @schema agentUpdateStrategy
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  # The priority class of the agent's pods.
  priorityClassName: system-node-critical
  # The requests and limits of the agent's container.
  # @schema resources
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# The operator, which runs the admission webhook, the scheduler extender and the quota controller.
# @schema required
operator:
  # Every replica serves the webhook, and the leader places pods.
  # @schema required {type: integer, minimum: 0}
  replicas: 2
  # Whether to evict pods with shares from a node while NVIDIA's GPU Operator upgrades its driver.
  # @schema required
  evictForDriverUpgrade: true
  # Whether that includes the pods below, as in the GPU Operator's own gpuPodDeletion settings. A pod
  # that is not evicted gets an event, and the upgrade waits for it.
  driverUpgrade:
    # Evict pods that have no controller, although nothing will replace them.
    force: false
    # Evict pods that have an emptyDir volume, although its data will be lost.
    deleteEmptyDir: false
  # How long a card must be Unhealthy or Lost before the Deployment and StatefulSet pods on it are evicted.
  # @schema duration
  evictFromFailedCardAfter: 6m
  # The nodes that may run the operator.
  # @schema labels
  nodeSelector: {}
  # The tolerations of the operator's pods.
  # @schema tolerations
  tolerations: []
  # A Kubernetes affinity for the operator's pods. If this is set, and a drain leaves every replica on
  # one node, the operator does not move them apart again.
  # @schema affinity
  affinity: {}
  # The replicas are always spread over nodes. These constraints are added to that, for example
  # {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}. One with
  # no labelSelector selects the operator's pods.
  # @schema spreadConstraints
  topologySpreadConstraints: []
  # Labels to add to the operator's pods.
  # @schema addedLabels
  podLabels: {}
  # Annotations to add to the operator's pods.
  # @schema annotations
  podAnnotations: {}
  # How replicas are replaced. While none is ready, no pod with a share can be created.
  # @schema operatorUpdateStrategy
  updateStrategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 25%
  # The priority class of the operator's pods.
  priorityClassName: system-cluster-critical
  # The requests and limits of the operator's container.
  # @schema resources
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# The unmodified kube-scheduler that runs in each operator pod.
# @schema required
scheduler:
  # @schema required
  image:
    # Set this to your own copy if nodes cannot pull from the Kubernetes project.
    # @schema required imageRepository
    repository: registry.k8s.io/kube-scheduler
    # If empty, the cluster's Kubernetes version is used, without any vendor suffix. If you use
    # `helm template`, see docs/install.md.
    # @schema imageTag
    tag: ""
  # The most requests per second that it sends to the API server, for events and conditions. This does
  # not limit binds, which the operator sends.
  # @schema required {type: integer, minimum: 1, maximum: 100000}
  qps: 50
  # The requests and limits of the scheduler's container.
  # @schema resources
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# @schema required
webhook:
  # The port on which the webhook listens. In a private cluster, the firewall often lets the control
  # plane reach nodes only on 10250.
  # @schema required webhookPort
  port: 10250
  # How long each TLS certificate is valid, from 20s to 3650days. The operator renews it halfway through.
  # @schema required duration
  certificateLifetime: 90days
  # Whether to serve the webhook from pods of its own, on the nodes' network. Turn this on if the control
  # plane cannot reach pods, as on EKS with Calico or Cilium. Those pods take the values under operator,
  # and need a node each.
  hostNetwork: false
  # The node's port for the webhook, with hostNetwork.
  # @schema nodePort
  hostPort: 10270
  # The node's port for its probes and metrics, with hostNetwork.
  # @schema nodePort
  hostHealthPort: 10271
  # @schema required
  certManager:
    # Whether cert-manager issues the certificate, instead of the operator.
    # @schema required
    enabled: false
    # Your own issuer, written as {kind: ClusterIssuer, name: ...}. It must fill in ca.crt. If empty,
    # the chart creates an issuer.
    # @schema issuerRef
    issuerRef: {}

# Who can read the metrics, which name every team's pods. The webhook's port stays open to all.
networkPolicy:
  # Whether to create the NetworkPolicy. It has an effect only if the cluster's network enforces policies.
  enabled: true
  # The namespaces whose pods can read the metrics, beside Tranche's own.
  # @schema namespaces
  metricsNamespaces:
    - monitoring
    - prometheus
    - observability
    - kube-system
    - gmp-system
    - gke-gmp-system
    - amazon-cloudwatch
    - opentelemetry-operator-system
    - openshift-monitoring
    - openshift-user-workload-monitoring
    - cattle-monitoring-system
    - datadog
  # Others that can, each written as in a NetworkPolicy: for example {ipBlock: {cidr: 10.0.0.0/24}}.
  # @schema networkPeers
  metricsFrom: []

# See docs/monitoring.md. serviceMonitors and alerts need the Prometheus Operator.
# @schema required
monitoring:
  # @schema required
  serviceMonitors:
    # Whether to create ServiceMonitors for the operator and the agents.
    enabled: false
    # How often Prometheus scrapes them.
    # @schema required {type: string, pattern: '^([0-9]+[hms])+$'}
    interval: 30s
    # The labels by which your Prometheus selects ServiceMonitors.
    # @schema labels
    labels: {}
  # @schema required
  alerts:
    # Whether to create a PrometheusRule with the alerts and the recording rules.
    enabled: false
    # The labels by which your Prometheus selects rules.
    # @schema labels
    labels: {}
  # @schema required
  dashboard:
    # Whether to create a ConfigMap that holds the dashboards, for Grafana's sidecar to load.
    enabled: false
    # The labels by which the sidecar selects ConfigMaps.
    # @schema labels
    labels: {grafana_dashboard: "1"}
