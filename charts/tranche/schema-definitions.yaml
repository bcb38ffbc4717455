# The rules that values.yaml names after @schema. `make values` copies them into values.schema.json.

imageRepository: {type: string, pattern: '^\S+$'}
# YAML may have read a tag as a number.
imageTag: {type: [string, integer], pattern: '^\S*$'}
pullSecrets:
  type: array
  items:
    type: object
    additionalProperties: false
    properties:
      name: {type: string, minLength: 1}

folderOrEmpty: {type: string, pattern: '^(/.*)?$'}
# The agent takes the folder for its own, so it must not be one of the system's.
stateDir:
  type: string
  pattern: '^/[^/].*$'
  not:
    pattern: '^/+(bin|boot|dev|etc|home|host|lib|lib64|media|mnt|opt|proc|root|run|sbin|srv|sys|tmp|usr|usr/+(lib|lib64|local)|var|var/+(lib|log|run|tmp|cache)|var/+lib/+(kubelet|containerd|docker|rancher)|(var/+)?run/+cdi)/*$|^/+(dev|proc|sys|host)/|/\.\.?(/|$)'
cards:
  type: array
  items: {type: [integer, string], minimum: 0, maximum: 999, pattern: '^([0-9]{1,3}|(GPU|gpu)-[0-9a-fA-F-]{36})$'}
reserve:
  anyOf:
    - {type: number, minimum: 0, exclusiveMaximum: 1}
    - type: string
      pattern: '^\s*(0|0?\.[0-9]+|[0-9]{1,2}(\.[0-9]+)?\s*%|[0-9]{1,9}(\.[0-9]+)?\s*([kKgGMtT]|[kKmMgGtT]([iI][bB]?|[bB])))\s*$'
quotaSize:
  anyOf:
    - {type: number, minimum: 0, exclusiveMaximum: 1}
    - type: string
      pattern: '^\s*(0|0?\.[0-9]+|(100|[0-9]{1,2}(\.[0-9]+)?)\s*%|[0-9]{1,7}(\.[0-9]+)?\s*([kKgGMtT]|[kKmMgGtT]([iI][bB]?|[bB])))\s*$'
defaultQuota:
  type: object
  additionalProperties: false
  properties:
    limit: {$ref: '#/definitions/quotaSize'}
    elasticLimit: {$ref: '#/definitions/quotaSize'}
    compute:
      type: object
      additionalProperties: false
      properties:
        maxWeight: {type: integer, minimum: 10, maximum: 100}
        allowLatency: {type: boolean}
    perPod:
      type: object
      additionalProperties: false
      properties:
        max: {$ref: '#/definitions/quotaSize'}
        default:
          allOf:
            - $ref: '#/definitions/quotaSize'
            # The smallest share is 256Mi.
            - not: {anyOf: [{const: 0}, {type: string, pattern: '^\s*([0.]+\s*[%a-zA-Z]*|[0-9.]{1,5}\s*[kK].*|(1?[0-9]?[0-9]|2[0-4][0-9]|25[0-5])\s*[mM].*)\s*$'}]}
schedulerNames:
  type: array
  items: {type: string, pattern: '^[*]?[a-z0-9./-]*$', minLength: 1}
memoryFactor: {type: integer, minimum: 1, maximum: 65536}
duration: {type: string, pattern: '^[0-9]{1,9} ?(s|m|h|d|days?)$'}
# The operator's pod uses these three for its metrics, its extender and its scheduler.
webhookPort: {type: integer, minimum: 1024, maximum: 65535, not: {enum: [8080, 8888, 10259]}}
# These belong to the kubelet, kube-proxy and the control plane.
nodePort: {type: integer, minimum: 1024, maximum: 65535, not: {enum: [10248, 10249, 10250, 10255, 10256, 10257, 10259]}}

key: {pattern: '^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$'}
labelValue: {type: [string, boolean, integer], minimum: 0, pattern: '^([A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?)?$'}
labels:
  type: object
  propertyNames: {$ref: '#/definitions/key'}
  additionalProperties: {$ref: '#/definitions/labelValue'}
# The chart selects its pods by these two.
addedLabels:
  allOf:
    - $ref: '#/definitions/labels'
    - propertyNames: {not: {enum: [app.kubernetes.io/name, app.kubernetes.io/component]}}
annotations:
  type: object
  propertyNames: {$ref: '#/definitions/key'}
  additionalProperties: {type: [string, boolean, integer]}
namespaces:
  type: array
  items: {type: string, pattern: '^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$'}
networkPeers:
  type: array
  items:
    type: object
    minProperties: 1
    additionalProperties: false
    properties:
      ipBlock: {type: object, required: [cidr]}
      namespaceSelector: {$ref: '#/definitions/labelSelector'}
      podSelector: {$ref: '#/definitions/labelSelector'}
# A misspelt field would be dropped, and leave a selector of everything.
labelSelector:
  type: object
  additionalProperties: false
  properties:
    matchLabels: {type: object, additionalProperties: {type: string}}
    matchExpressions: {type: array}

affinity:
  type: object
  additionalProperties: false
  properties:
    nodeAffinity: {type: object}
    podAffinity: {type: object}
    podAntiAffinity: {type: object}
tolerations:
  type: array
  items:
    type: object
    additionalProperties: false
    properties:
      key: {type: string}
      operator: {enum: [Exists, Equal]}
      value: {type: string}
      effect: {enum: ['', NoSchedule, PreferNoSchedule, NoExecute]}
      tolerationSeconds: {type: integer}
    # Kubernetes would refuse every pod that was given another kind.
    if: {required: [operator], properties: {operator: {const: Exists}}}
    then: {properties: {value: {const: ''}}}
    else: {required: [key]}
spreadConstraints:
  type: array
  items:
    type: object
    additionalProperties: false
    required: [topologyKey, maxSkew, whenUnsatisfiable]
    properties:
      topologyKey: {type: string, minLength: 1}
      maxSkew: {type: integer, minimum: 1}
      whenUnsatisfiable: {enum: [DoNotSchedule, ScheduleAnyway]}
      labelSelector: {$ref: '#/definitions/labelSelector'}
      matchLabelKeys: {type: array, items: {type: string}}
      minDomains: {type: integer, minimum: 1}
      nodeAffinityPolicy: {enum: [Honor, Ignore]}
      nodeTaintsPolicy: {enum: [Honor, Ignore]}

quantities:
  type: object
  additionalProperties: {type: [string, number], minimum: 0, pattern: '^[0-9.]+([eE][0-9]+|[KMGTPE]i|[mkMGTPE])?$'}
  properties:
    # With no unit it would be bytes, and with m thousandths of one. No container could start.
    memory: {type: [string, number], minimum: 4194304, pattern: '^([0-9.]+([eE][0-9]+|[KMGTPE]i|[kMGTPE])|[0-9]{7,})$'}
resources:
  type: object
  additionalProperties: false
  properties:
    requests: {$ref: '#/definitions/quantities'}
    limits: {$ref: '#/definitions/quantities'}
    claims: {type: array}

countOrPercentage: {type: [integer, string], minimum: 0, pattern: '^(100|[1-9]?[0-9])%$'}
agentUpdateStrategy:
  type: object
  additionalProperties: false
  properties:
    type: {enum: [RollingUpdate, OnDelete]}
    rollingUpdate:
      type: object
      additionalProperties: false
      properties:
        maxSurge: {const: 0}
        maxUnavailable: {allOf: [{$ref: '#/definitions/countOrPercentage'}, {not: {enum: [0, 0%]}}]}
operatorUpdateStrategy:
  type: object
  additionalProperties: false
  properties:
    type: {const: RollingUpdate}
    rollingUpdate:
      type: object
      additionalProperties: false
      properties:
        maxSurge: {$ref: '#/definitions/countOrPercentage'}
        maxUnavailable: {$ref: '#/definitions/countOrPercentage'}

issuerRef:
  type: object
  additionalProperties: false
  dependencies: {kind: [name], group: [name]}
  properties:
    name: {type: string, minLength: 1}
    kind: {type: string}
    group: {type: string}
