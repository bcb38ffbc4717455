# Generated from common/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustergpumemoryquotas.tranche.dev
spec:
  group: tranche.dev
  names:
    categories:
    - tranche
    kind: ClusterGpuMemoryQuota
    plural: clustergpumemoryquotas
    shortNames:
    - cgmq
    singular: clustergpumemoryquota
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.namespaces
      name: Namespaces
      type: integer
    - jsonPath: .status.limit
      name: Limit
      type: string
    - jsonPath: .status.guaranteed
      name: Guaranteed
      type: string
    - jsonPath: .status.booked
      name: Booked
      type: string
    - jsonPath: .status.used
      name: Used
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
        description: Is a GpuMemoryQuota for several namespaces together. One with no podSelector and no gpuSelector makes a team of its namespaces. Their users can read it as an AppliedGpuMemoryQuota.
        properties:
          spec:
            description: |-
              How much GPU memory the pods of the selected namespaces may book together, and how much they are
              guaranteed. Set `namespaceSelector`, and at least one of `limit`, `guaranteed`,
              `elasticLimit`, `perPod`, `compute` and `weight`.
            properties:
              compute:
                description: |-
                  What the selected pods may ask of their cards' time. If this is not set, they may have any weight,
                  but not the latency class.
                nullable: true
                properties:
                  allowLatency:
                    description: |-
                      Whether a pod may have `tranche.dev/compute-class: latency`, which slows the other pods on its
                      card. Every quota that matches the pod must allow it.
                    nullable: true
                    type: boolean
                  maxWeight:
                    description: The highest `tranche.dev/compute-weight`, from 10 to 100. A pod that names no weight has 10.
                    format: int32
                    maximum: 100.0
                    minimum: 10.0
                    nullable: true
                    type: integer
                type: object
              elasticLimit:
                description: |-
                  The most that the limits of the selected elastic pods may add up to. Those are the pods with
                  the annotation `tranche.dev/gpu-memory-limit`. Write it like `limit`; `0` allows no elastic pod.
                  If this is not set, `limit` and `perPod.max` also cap the limit of each elastic pod. If it is,
                  they count only what pods book.
                maxLength: 64
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write an amount such as 120Gi, or a fraction such as 50%
                  rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
              gpuSelector:
                description: |-
                  The cards (GPUs) that the quota applies to. If this is empty or not set, it applies to all
                  of them. Memory on other cards is neither counted nor limited.
                nullable: true
                properties:
                  models:
                    description: |-
                      The models of card that match, at most 64, such as `H100` or `A100 80GB`. Whole words are
                      compared and case is ignored, so `A10` does not match an A100. If this is empty, every model
                      matches.
                    items:
                      maxLength: 64
                      pattern: ^[^,;|!]*[0-9A-Za-z][^,;|!]*$
                      type: string
                    maxItems: 64
                    type: array
                  nodeLabels:
                    additionalProperties:
                      type: string
                    description: Labels that the card's node must all have, at most 64. If this is empty, every node matches.
                    maxProperties: 64
                    type: object
                type: object
              guaranteed:
                description: |-
                  The GPU memory that the selected pods can always get. Write it like `limit`, which it must
                  not exceed. Other pods may borrow the part that is not booked, and are evicted when it is
                  needed. Whatever the selected pods book beyond the guarantee is borrowed in the same way. If
                  this is not set, nothing is guaranteed.
                maxLength: 64
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write an amount such as 120Gi, or a fraction such as 50%
                  rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
              limit:
                description: |-
                  The most GPU memory that the selected pods may book together. Write an amount such as
                  `120Gi`, or a fraction of the selected cards' total capacity, from `0%` to `100%`. A pod that
                  would exceed the limit stays Pending, so `0` keeps every new pod waiting. Lowering the limit
                  evicts no pod. If this is not set, there is no limit.
                maxLength: 64
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write an amount such as 120Gi, or a fraction such as 50%
                  rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
              namespaceSelector:
                description: The namespaces that the quota applies to, by their labels. Write `{}` for all of them.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 317
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            maxLength: 317
                            type: string
                          maxItems: 64
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and Exists and DoesNotExist must have none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 317
                      type: string
                    maxProperties: 64
                    type: object
                type: object
              overrideDisruptionBudgetsAfter:
                description: |-
                  How long a pod within the guarantee waits for the PodDisruptionBudgets of pods that have
                  borrowed its memory, such as `10m` or `1h30m`. After that, those pods are deleted all the
                  same, with their grace periods. If this is not set, budgets are never overridden.
                maxLength: 64
                nullable: true
                pattern: ^ *([0-9]{1,6} ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?) *)+$
                type: string
              perPod:
                description: |-
                  The default size and the largest size of a single pod. A fraction here is of the card that
                  the pod is placed on.
                nullable: true
                properties:
                  default:
                    description: |-
                      The size of a pod that has the annotation `tranche.dev/gpu-memory: default`. It must be more
                      than zero, and at most `max`. If no quota that matches such a pod sets this, the pod is
                      refused.
                    maxLength: 64
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write an amount such as 120Gi, or a fraction such as 50%
                      rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
                  max:
                    description: |-
                      The most that one pod may book. An amount limits the pod's total over all of its cards. A
                      fraction limits its part of each card. If this is not set, there is no maximum.
                    maxLength: 64
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write an amount such as 120Gi, or a fraction such as 50%
                      rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
                type: object
                x-kubernetes-validations:
                - message: default is more than max; lower the first or raise the second
                  rule: '!has(self.default) || !has(self.max) || type(self.default) == int || type(self.max) == int || self.default.matches(''[a-zA-Z]'') != self.max.matches(''[a-zA-Z]'') || double(''0'' + self.default.find(''[0-9]*[.]?[0-9]+'')) * (self.default.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.default.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0) <= 1.000000001 * double(''0'' + self.max.find(''[0-9]*[.]?[0-9]+'')) * (self.max.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.max.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0)'
                - message: default must be more than zero; write a size such as 4Gi
                  rule: '!has(self.default) || (type(self.default) == string && self.default.matches(''[1-9]''))'
              podSelector:
                description: |-
                  The pods of the namespace that the quota applies to. If this is empty or not set, it applies
                  to all of them. Users choose their pods' labels, so they can avoid a quota that has a
                  selector. To limit a whole namespace, also give it a quota without one.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 317
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            maxLength: 317
                            type: string
                          maxItems: 64
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and Exists and DoesNotExist must have none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 317
                      type: string
                    maxProperties: 64
                    type: object
                type: object
              weight:
                description: |-
                  When several teams wait for memory beyond their guarantees, it goes to them in proportion to
                  their weights. Write a whole number from 1 to 1000. The default is 1. It has an effect only
                  on a quota with no `podSelector` and no `gpuSelector`, and not on the quota of a namespace
                  that is in a team.
                format: int32
                maximum: 1000.0
                minimum: 1.0
                nullable: true
                type: integer
            required:
            - namespaceSelector
            type: object
            x-kubernetes-validations:
            - message: guaranteed is more than limit; lower the first or raise the second
              rule: '!has(self.guaranteed) || !has(self.limit) || type(self.guaranteed) == int || type(self.limit) == int || self.guaranteed.matches(''[a-zA-Z]'') != self.limit.matches(''[a-zA-Z]'') || double(''0'' + self.guaranteed.find(''[0-9]*[.]?[0-9]+'')) * (self.guaranteed.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.guaranteed.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0) <= 1.000000001 * double(''0'' + self.limit.find(''[0-9]*[.]?[0-9]+'')) * (self.limit.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.limit.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0)'
            - message: set at least one of limit, guaranteed, elasticLimit, perPod, compute and weight
              rule: has(self.limit) || has(self.guaranteed) || has(self.elasticLimit) || has(self.perPod) || has(self.compute) || has(self.weight)
            - message: overrideDisruptionBudgetsAfter applies only to a guarantee; set guaranteed too
              rule: '!has(self.overrideDisruptionBudgetsAfter) || has(self.guaranteed)'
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
        title: ClusterGpuMemoryQuota
        type: object
    served: true
    storage: true
    subresources:
      status: {}
