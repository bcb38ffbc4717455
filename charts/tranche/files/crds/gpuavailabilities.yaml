# Generated from common/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuavailabilities.tranche.dev
spec:
  group: tranche.dev
  names:
    kind: GpuAvailability
    plural: gpuavailabilities
    singular: gpuavailability
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Reports the most GPU memory that is free on one card of each kind. There is one, named cluster, which Tranche's operator updates and every user may read. It names no node, pod or team.
        properties:
          spec:
            description: Always empty, because a GpuAvailability only reports.
            type: object
          status:
            description: What the operator last reported.
            nullable: true
            properties:
              cards:
                default: []
                description: The cards that take new pods, in groups that every quota treats alike.
                items:
                  description: Cards of one model and size.
                  properties:
                    capacity:
                      description: The memory that pods can book of each card, such as `80Gi`.
                      type: string
                    model:
                      description: The cards' product name.
                      type: string
                    mostFree:
                      description: The most that a new pod could book of one of the cards.
                      type: string
                    nodeLabels:
                      additionalProperties:
                        type: string
                      description: Those labels of the cards' nodes by which some quota selects cards.
                      type: object
                  required:
                  - capacity
                  - model
                  - mostFree
                  type: object
                type: array
            type: object
        required:
        - spec
        title: GpuAvailability
        type: object
    served: true
    storage: true
