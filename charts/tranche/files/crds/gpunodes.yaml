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
        description: The cards of the node with the same name, as its agent finds them.
        properties:
          spec:
            description: 'Empty: a `GpuNode` only reports.'
            type: object
          status:
            description: What the node's agent has found.
            nullable: true
            properties:
              away:
                description: |-
                  The cards that were shared within the last day, and have failed or are in maintenance. Quotas
                  still count them.
                items:
                  description: A card that was shared, and is expected back.
                  properties:
                    capacityBytes:
                      description: What pods could book of it.
                      format: int64
                      minimum: 0.0
                      type: integer
                    model:
                      description: The product's name.
                      type: string
                    since:
                      description: When it went.
                      format: date-time
                      type: string
                    uuid:
                      description: As `nvidia-smi -L` shows it.
                      type: string
                  required:
                  - capacityBytes
                  - model
                  - since
                  - uuid
                  type: object
                type: array
              cards:
                description: The cards that are shared.
                items:
                  description: One physical card.
                  properties:
                    bookedBytes:
                      default: 0
                      description: What the pods that have started have booked.
                      format: int64
                      minimum: 0.0
                      type: integer
                    capacityBytes:
                      description: |-
                        What pods can book: the whole, less what the driver and the administrator reserve.
                        Fractions are of this.
                      format: int64
                      minimum: 0.0
                      type: integer
                    model:
                      description: The product's name.
                      type: string
                    totalBytes:
                      description: The whole card.
                      format: int64
                      minimum: 0.0
                      type: integer
                    unbookedUseBytes:
                      default: 0
                      description: What is in use outside any pod's booking, rounded up to 64 MiB. It is not offered to new pods.
                      format: int64
                      minimum: 0.0
                      type: integer
                    usedBytes:
                      default: 0
                      description: What is in use in all, to the nearest 64 MiB.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uuid:
                      description: As `nvidia-smi -L` shows it.
                      type: string
                  required:
                  - capacityBytes
                  - model
                  - totalBytes
                  - uuid
                  type: object
                type: array
              conditions:
                description: |-
                  `Ready` says whether pods can be placed here, and if not, why. `Exclusive` is false while
                  another device plugin offers a card that was meant to be shared.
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
                description: The version of the NVIDIA driver.
                nullable: true
                type: string
              injection:
                description: 'How cards and driver reach a container: `mounts`, `toolkit` or `cdi`.'
                nullable: true
                type: string
              pods:
                description: What each pod with a share uses.
                items:
                  description: What one pod uses of the node's cards.
                  properties:
                    grants:
                      description: One for each card of each of its pools.
                      items:
                        description: What one pool uses of one card.
                        properties:
                          lastRefusal:
                            description: The last of those.
                            nullable: true
                            properties:
                              askedBytes:
                                description: Its size.
                                format: int64
                                minimum: 0.0
                                type: integer
                              heldBytes:
                                description: What the pool held at the time.
                                format: int64
                                minimum: 0.0
                                type: integer
                            required:
                            - askedBytes
                            - heldBytes
                            type: object
                          limitBytes:
                            description: The limit in force.
                            format: int64
                            minimum: 0.0
                            type: integer
                          peakBytes:
                            default: 0
                            description: The most that it has used, in the same way.
                            format: int64
                            minimum: 0.0
                            type: integer
                          pool:
                            description: The pool's number in the pod's placement.
                            format: int64
                            minimum: 0.0
                            type: integer
                          refusals:
                            default: 0
                            description: How many of its requests have been refused for the limit.
                            format: int64
                            minimum: 0.0
                            type: integer
                          usedBytes:
                            description: By the driver or by the pool's ledger, whichever says more, rounded up to 64 MiB.
                            format: int64
                            minimum: 0.0
                            type: integer
                          uuid:
                            description: The card.
                            type: string
                        required:
                        - limitBytes
                        - pool
                        - usedBytes
                        - uuid
                        type: object
                      type: array
                    name:
                      description: Its name.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    revision:
                      description: The revision of its placement that was in force before these figures were taken.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uid:
                      description: Its UID.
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
                description: The pods that have no share, and yet hold memory of a card that is shared.
                items:
                  description: A pod with no share that holds memory of a shared card.
                  properties:
                    exemption:
                      description: Why it is never evicted, if it is not.
                      nullable: true
                      type: string
                    name:
                      description: Its name.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    onBookedMemory:
                      default: false
                      description: Whether other pods have booked some of that memory.
                      type: boolean
                    uid:
                      description: Its UID.
                      type: string
                    usedBytes:
                      description: Rounded up to 64 MiB.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uuid:
                      description: The card.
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
                description: The new sizes that have been granted and could not be applied. The agent keeps trying.
                items:
                  description: A placement that is not in force.
                  properties:
                    message:
                      description: What stands in the way.
                      type: string
                    revision:
                      description: The revision of its placement.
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
                description: The cards' capacities, in one line for people to read.
                nullable: true
                type: string
              withheld:
                description: The cards that are not, and why.
                items:
                  description: A card on which no pod is placed.
                  properties:
                    message:
                      description: The same, for people.
                      type: string
                    reason:
                      description: |-
                        `NotChosen` by the administrator, `Contested` by another device plugin, in `Mig` mode,
                        `Unhealthy`, or `Lost`.
                      type: string
                    uuid:
                      description: As `nvidia-smi -L` shows it.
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
