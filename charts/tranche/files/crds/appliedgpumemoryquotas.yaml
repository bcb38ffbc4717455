# Generated from common/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: appliedgpumemoryquotas.tranche.dev
spec:
  group: tranche.dev
  names:
    categories:
    - tranche
    kind: AppliedGpuMemoryQuota
    plural: appliedgpumemoryquotas
    shortNames:
    - agmq
    singular: appliedgpumemoryquota
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.source
      name: Source
      type: string
    - jsonPath: .status.limit
      name: Limit
      type: string
    - jsonPath: .status.guaranteed
      name: Guaranteed
      type: string
    - jsonPath: .status.booked
      name: Booked
      type: string
    - jsonPath: .status.borrowed
      name: Borrowed
      type: string
    - jsonPath: .status.waitingPods
      name: Waiting
      type: integer
    - jsonPath: .status.conditions[?(@.type=="WithinLimit")].reason
      name: State
      type: string
    - jsonPath: .status.conditions[?(@.type=="GuaranteeBacked")].status
      name: Backed
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Shows a quota that applies to this namespace but is defined outside it. Tranche's operator keeps it up to date, and changing it has no effect.
        properties:
          spec:
            description: Where the quota is defined, and a copy of its fields, which are those of a GpuMemoryQuota.
            properties:
              source:
                description: |-
                  `Cluster` for the ClusterGpuMemoryQuota of the same name, or `Default` for the chart value
                  `defaultQuota`.
                enum:
                - Cluster
                - Default
                type: string
            required:
            - source
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: What the selected pods have booked and use at present.
            nullable: true
            properties:
              booked:
                default: ''
                description: The total size of the selected pods that have been placed on a card.
                type: string
              borrowed:
                default: ''
                description: The part of `booked` that is beyond the guarantee. Pods may be evicted to reclaim it.
                type: string
              conditions:
                default: []
                description: |-
                  `WithinLimit` is false when more is booked than the limit, or when the spec is invalid.
                  `GuaranteeBacked` is false when the guarantees of all quotas add up to more memory than
                  the cards have, or those of a team's namespaces to more than the team's, so that some of
                  them cannot be kept.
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
              elasticLimit:
                description: '`elasticLimit`, converted to an amount. Absent if the quota has none.'
                nullable: true
                type: string
              elasticTotal:
                description: What the limits of the selected elastic pods add up to. Absent if there are none.
                nullable: true
                type: string
              guaranteed:
                default: ''
                description: The guarantee, converted to an amount. It is `0` if the quota has no guarantee.
                type: string
              limit:
                description: The limit, converted to an amount. Absent if the quota has no limit.
                nullable: true
                type: string
              namespaces:
                description: How many namespaces a ClusterGpuMemoryQuota selects.
                format: int32
                nullable: true
                type: integer
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                format: int64
                type: integer
              used:
                description: |-
                  The memory that those pods actually use, as their nodes last reported it. Absent
                  from an AppliedGpuMemoryQuota.
                type: string
              waitingPods:
                default: 0
                description: How many of the selected pods are waiting to be placed, for any reason.
                format: int32
                type: integer
            type: object
        required:
        - spec
        title: AppliedGpuMemoryQuota
        type: object
    served: true
    storage: true
