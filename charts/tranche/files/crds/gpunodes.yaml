# Generated from common/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.tranche.dev
spec:
  group: tranche.dev
  names:
    categories:
    - tranche
    kind: GpuNode
    plural: gpunodes
    singular: gpunode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Exclusive")].status
      name: Exclusive
      type: string
    - jsonPath: .status.summary
      name: Cards
      type: string
    - jsonPath: .status.driverVersion
      name: Driver
      type: string
    - jsonPath: .status.injection
      name: Injection
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Reports the GPUs (cards) of the node with the same name, and the pods that use them. Tranche's agent on that node creates and updates it.
        properties:
          spec:
            description: |-
              Always empty, because a GpuNode only reports. To change which cards are shared, use the chart's
              values or the node's annotations.
            type: object
          status:
            description: What the node's agent last reported.
            nullable: true
            properties:
              away:
                description: |-
                  The cards that were shared within the last 24 hours, and have since failed or gone into
                  maintenance. Quotas that are fractions still count them.
                items:
                  description: A card that is out of service, and is expected to be shared again.
                  properties:
                    capacityBytes:
                      description: The memory that pods could book while the card was in service.
                      format: int64
                      minimum: 0.0
                      type: integer
                    model:
                      description: The card's product name.
                      type: string
                    since:
                      description: When the card went out of service.
                      format: date-time
                      type: string
                    uuid:
                      description: The card's UUID, as `nvidia-smi -L` shows it.
                      type: string
                  required:
                  - capacityBytes
                  - model
                  - since
                  - uuid
                  type: object
                type: array
              cards:
                description: The cards that pods can share. If there are none, the `Ready` condition says why.
                items:
                  description: One physical GPU that pods can share.
                  properties:
                    bookedBytes:
                      default: 0
                      description: The memory booked by the pods that have started on this card.
                      format: int64
                      minimum: 0.0
                      type: integer
                    capacityBytes:
                      description: |-
                        The memory that pods can book: the total, less what the driver and the administrator
                        reserve. A share such as `25%` is a fraction of this.
                      format: int64
                      minimum: 0.0
                      type: integer
                    model:
                      description: The card's product name, such as `NVIDIA H100 80GB HBM3`.
                      type: string
                    totalBytes:
                      description: All the memory that the card has.
                      format: int64
                      minimum: 0.0
                      type: integer
                    unbookedUseBytes:
                      default: 0
                      description: |-
                        The memory in use that no pod has booked, rounded up to 64 MiB. It is not offered to new
                        pods.
                      format: int64
                      minimum: 0.0
                      type: integer
                    usedBytes:
                      default: 0
                      description: The memory in use by all processes, to the nearest 64 MiB.
                      format: int64
                      minimum: 0.0
                      type: integer
                    utilizationPercent:
                      description: How much of the recent time the card has been at work. Absent if that is not known.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uuid:
                      description: The card's UUID, as `nvidia-smi -L` shows it.
                      type: string
                  required:
                  - capacityBytes
                  - model
                  - totalBytes
                  - uuid
                  type: object
                type: array
              compute:
                description: Whether the node can divide its cards' time, for the pods with a `tranche.dev/compute-` annotation.
                type: boolean
              computeProblem:
                description: Why it cannot.
                nullable: true
                type: string
              conditions:
                description: |-
                  `Ready` says whether pods can be placed on the node, and if not, why. `Exclusive` is false
                  while another device plugin offers a card that was meant to be shared.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              driverVersion:
                description: The version of the NVIDIA driver. Absent while the agent has no driver open.
                nullable: true
                type: string
              elasticMemory:
                description: Whether the agent can run elastic pods, which are those with `tranche.dev/gpu-memory-limit`.
                type: boolean
              injection:
                description: 'How a container is given its cards and the driver''s files: `mounts`, `toolkit` or `cdi`.'
                nullable: true
                type: string
              pods:
                description: The pods with a share, and the GPU memory that each one uses.
                items:
                  description: The GPU memory that one pod with a share uses.
                  properties:
                    grants:
                      description: |-
                        One entry for each card of each of the pod's pools. A pool is a memory budget that one or
                        more of the pod's containers share.
                      items:
                        description: The memory that one pool uses on one card.
                        properties:
                          elastic:
                            description: Present only for an elastic pool, which is one with `tranche.dev/gpu-memory-limit`.
                            nullable: true
                            properties:
                              grantBytes:
                                description: The memory that the agent lets the pool hold at present.
                                format: int64
                                minimum: 0.0
                                type: integer
                              parkedBytes:
                                description: |-
                                  The memory that has been moved to host memory, rounded up to 64 MiB. It is not part of
                                  `usedBytes`, but counts against the limit.
                                format: int64
                                minimum: 0.0
                                type: integer
                              shareBytes:
                                description: The memory that the pool is guaranteed. What it uses beyond this is its burst.
                                format: int64
                                minimum: 0.0
                                type: integer
                              state:
                                description: |-
                                  `Awake`, `CannotPark`, `Parked`, `Waking` or `NoRoom`. The pod's condition
                                  `tranche.dev/GpuMemoryParked` has the details.
                                type: string
                            required:
                            - grantBytes
                            - parkedBytes
                            - shareBytes
                            - state
                            type: object
                          gpuTimePercent:
                            description: |-
                              An estimate of how much of the card's recent time went to the pool, in steps of 5. Absent if
                              that is not known.
                            format: int64
                            minimum: 0.0
                            type: integer
                          lastRefusal:
                            description: The most recent allocation that was refused. Absent if none has been.
                            nullable: true
                            properties:
                              askedBytes:
                                description: The size of the allocation.
                                format: int64
                                minimum: 0.0
                                type: integer
                              heldBytes:
                                description: The memory that the pool already held.
                                format: int64
                                minimum: 0.0
                                type: integer
                            required:
                            - askedBytes
                            - heldBytes
                            type: object
                          limitBytes:
                            description: The limit that is in force.
                            format: int64
                            minimum: 0.0
                            type: integer
                          peakBytes:
                            default: 0
                            description: The most memory that the pool has used at once, measured like `usedBytes`.
                            format: int64
                            minimum: 0.0
                            type: integer
                          pool:
                            description: The pool's index in the pod's `tranche.dev/placement` annotation, counted from 0.
                            format: int64
                            minimum: 0.0
                            type: integer
                          refusals:
                            default: 0
                            description: How many allocations have been refused because they would have exceeded the limit.
                            format: int64
                            minimum: 0.0
                            type: integer
                          usedBytes:
                            description: |-
                              The memory in use, rounded up to 64 MiB. It is the larger of the driver's figure and
                              Tranche's own count.
                            format: int64
                            minimum: 0.0
                            type: integer
                          uuid:
                            description: The card's UUID.
                            type: string
                        required:
                        - limitBytes
                        - pool
                        - usedBytes
                        - uuid
                        type: object
                      type: array
                    name:
                      description: The pod's name.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    revision:
                      description: |-
                        The revision of the pod's `tranche.dev/placement` annotation that was in force before these
                        figures were measured. It starts at 0, and rises as the pod is resized.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uid:
                      description: The pod's UID.
                      type: string
                  required:
                  - grants
                  - name
                  - namespace
                  - revision
                  - uid
                  type: object
                type: array
              podsWithoutShare:
                description: The pods that have no share, but hold memory on a shared card. Normally there are none.
                items:
                  description: A pod that has no share, but holds memory on a shared card.
                  properties:
                    exemption:
                      description: Why the pod is exempt from eviction. Absent if it is not exempt.
                      nullable: true
                      type: string
                    name:
                      description: The pod's name.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    onBookedMemory:
                      default: false
                      description: Whether other pods have booked some of that memory.
                      type: boolean
                    uid:
                      description: The pod's UID.
                      type: string
                    usedBytes:
                      description: The memory that the pod holds on the card, rounded up to 64 MiB.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uuid:
                      description: The card's UUID.
                      type: string
                  required:
                  - name
                  - namespace
                  - uid
                  - usedBytes
                  - uuid
                  type: object
                type: array
              stuckResizes:
                description: |-
                  The resizes that the operator has granted but the agent could not apply. The agent keeps
                  trying. Normally there are none.
                items:
                  description: A resize that the node has not been able to apply.
                  properties:
                    message:
                      description: What prevents it.
                      type: string
                    revision:
                      description: The revision of the pod's `tranche.dev/placement` annotation that cannot be applied.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uid:
                      description: The pod's UID.
                      type: string
                  required:
                  - message
                  - revision
                  - uid
                  type: object
                type: array
              summary:
                description: The capacities of the shared cards in one line, for the Cards column of `kubectl get`.
                nullable: true
                type: string
              withheld:
                description: The node's other cards, each with the reason why it is not shared.
                items:
                  description: A card on which no new pod is placed.
                  properties:
                    message:
                      description: The details of the reason.
                      type: string
                    reason:
                      description: |-
                        Why the card is withheld: `NotChosen` (the administrator has not chosen it for sharing),
                        `Contested` (another device plugin offers it), `Mig` (it is in MIG mode), `Unhealthy` (it
                        has had a fatal error) or `Lost` (it does not respond).
                      type: string
                    uuid:
                      description: The card's UUID, as `nvidia-smi -L` shows it.
                      type: string
                  required:
                  - message
                  - reason
                  - uuid
                  type: object
                type: array
            type: object
        required:
        - spec
        title: GpuNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
