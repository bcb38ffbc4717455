# Generated from common/api by `make crds`.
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
        description: Bounds the GPU memory that the pods of a namespace book together, and guarantees them some. Every quota that matches a pod applies.
        properties:
          spec:
            description: What some pods of the namespace may book, and what they can count on.
            properties:
              gpuSelector:
                description: The cards that count; by default all. The quota has no say on other cards.
                nullable: true
                properties:
                  models:
                    description: The card must be one of these, such as `H100` or `A100 80GB`. Whole words match, in any case.
                    items:
                      maxLength: 64
                      pattern: ^[^,;|!]*[0-9A-Za-z][^,;|!]*$
                      type: string
                    maxItems: 64
                    type: array
                  nodeLabels:
                    additionalProperties:
                      type: string
                    description: The card's node must have all of these labels.
                    maxProperties: 64
                    type: object
                type: object
              guaranteed:
                description: |-
                  An amount or a fraction that the pods can count on. What they leave idle is lent to others,
                  who are evicted when it is needed. What they book beyond it is borrowed.
                maxLength: 64
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write an amount such as 120Gi, or a fraction such as 50%
                  rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
              limit:
                description: |-
                  An amount such as `120Gi`, or a fraction of the selected cards such as `50%`. A pod that would
                  pass it waits. Lowering it evicts nobody. `0` keeps every pod waiting.
                maxLength: 64
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write an amount such as 120Gi, or a fraction such as 50%
                  rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
              perPod:
                description: The size of each pod.
                nullable: true
                properties:
                  default:
                    description: 'The share of a pod that writes `tranche.dev/gpu-memory: default`.'
                    maxLength: 64
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write an amount such as 120Gi, or a fraction such as 50%
                      rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
                  max:
                    description: An amount bounds what a pod books in all. A fraction bounds what it books of each card.
                    maxLength: 64
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write an amount such as 120Gi, or a fraction such as 50%
                      rule: 'type(self) == int ? self == 0 : self.matches(r''^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$'')'
                type: object
                x-kubernetes-validations:
                - message: default is more than max
                  rule: '!has(self.default) || !has(self.max) || type(self.default) == int || type(self.max) == int || self.default.matches(''[a-zA-Z]'') != self.max.matches(''[a-zA-Z]'') || double(''0'' + self.default.find(''[0-9]*[.]?[0-9]+'')) * (self.default.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.default.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0) <= 1.000000001 * double(''0'' + self.max.find(''[0-9]*[.]?[0-9]+'')) * (self.max.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.max.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0)'
                - message: default is no memory at all
                  rule: '!has(self.default) || (type(self.default) == string && self.default.matches(''[1-9]''))'
              podSelector:
                description: |-
                  The pods that count; by default all. Users choose their pods' labels, so this divides a
                  namespace and does not confine it.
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
                      - message: In and NotIn need values, and the other operators take none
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
            type: object
            x-kubernetes-validations:
            - message: guaranteed is more than limit
              rule: '!has(self.guaranteed) || !has(self.limit) || type(self.guaranteed) == int || type(self.limit) == int || self.guaranteed.matches(''[a-zA-Z]'') != self.limit.matches(''[a-zA-Z]'') || double(''0'' + self.guaranteed.find(''[0-9]*[.]?[0-9]+'')) * (self.guaranteed.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.guaranteed.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0) <= 1.000000001 * double(''0'' + self.limit.find(''[0-9]*[.]?[0-9]+'')) * (self.limit.matches(''[%a-zA-Z]'') ? {'''': 1.0, ''%'': 1.0, ''k'': 1e3, ''ki'': 1024.0, ''m'': 1e6, ''mi'': 1048576.0, ''g'': 1e9, ''gi'': 1073741824.0, ''t'': 1e12, ''ti'': 1099511627776.0, ''p'': 1e15, ''pi'': 1125899906842624.0, ''e'': 1e18, ''ei'': 1152921504606846976.0}[self.limit.lowerAscii().find(''[kmgtpe]i?|%'')] : 100.0)'
            - message: set at least one of limit, guaranteed and perPod
              rule: has(self.limit) || has(self.guaranteed) || has(self.perPod)
          status:
            description: Where the quota's pods stand.
            nullable: true
            properties:
              booked:
                default: ''
                description: The sum of the shares of the placed pods.
                type: string
              borrowed:
                default: ''
                description: What is booked beyond the guarantee.
                type: string
              conditions:
                default: []
                description: |-
                  `WithinLimit` is false when more is booked than the limit, or the spec cannot be read.
                  `GuaranteeBacked` is false when the guarantees on the cards sum to more than the cards.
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
              guaranteed:
                default: ''
                description: The guarantee as an amount.
                type: string
              limit:
                description: The limit as an amount, if there is one.
                nullable: true
                type: string
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                format: int64
                type: integer
              used:
                default: ''
                description: What they really use, as their nodes last reported it.
                type: string
              waitingPods:
                default: 0
                description: How many pods wait to be placed, for any reason.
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
