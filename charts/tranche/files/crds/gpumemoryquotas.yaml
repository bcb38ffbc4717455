# Generated from api/ by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpumemoryquotas.tranche.dev
spec:
  group: tranche.dev
  names:
    categories:
    - tranche
    kind: GpuMemoryQuota
    plural: gpumemoryquotas
    shortNames:
    - gmq
    singular: gpumemoryquota
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.limit
      name: Limit
      type: string
    - jsonPath: .status.booked
      name: Booked
      type: string
    - jsonPath: .status.waitingPods
      name: Waiting
      type: integer
    - jsonPath: .status.conditions[?(@.type=="WithinLimit")].reason
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Bounds the GPU memory that the pods of a namespace book together. Every quota of the namespace applies.
        properties:
          spec:
            description: What the pods of the namespace may book.
            properties:
              limit:
                description: |-
                  An amount such as `120Gi`, or a fraction of all the cluster's cards such as `50%`. A pod
                  that would pass it waits. Lowering it evicts nobody. `0` keeps every pod waiting.
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write an amount such as 120Gi, or a fraction such as 50%
                  rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+|0*[.][0-9]+|1[.]0+|[0-9.]+[\s\pZ]*(%|(?i:[kmgtpe]i?b?|b)))[\s\pZ]*$'')'
            required:
            - limit
            type: object
          status:
            description: Where the namespace stands.
            nullable: true
            properties:
              booked:
                default: ''
                description: The sum of the shares of the namespace's placed pods.
                type: string
              conditions:
                default: []
                description: '`WithinLimit` is false when more is booked than the limit, or the limit cannot be read.'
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
              limit:
                default: ''
                description: The limit as an amount.
                type: string
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                format: int64
                type: integer
              waitingPods:
                default: 0
                description: How many of the namespace's pods wait to be placed, for any reason.
                format: int32
                type: integer
            type: object
        required:
        - spec
        title: GpuMemoryQuota
        type: object
    served: true
    storage: true
    subresources:
      status: {}
