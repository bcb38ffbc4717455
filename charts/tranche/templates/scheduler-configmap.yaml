apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-scheduler
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceName: tranche
      resourceNamespace: {{ .Release.Namespace | quote }}
      # These are shorter than usual.
      # A former leader's late writes fail with a conflict, so an overlap is harmless.
      leaseDuration: 11s
      renewDeadline: 10s
      retryPeriod: 1s
    clientConnection: {qps: {{ .Values.scheduler.qps }}, burst: {{ mul 2 .Values.scheduler.qps }}}
    profiles:
      - schedulerName: tranche
        plugins:
          score:
            # The pod's policy, pack or spread, takes the place of these.
            disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}, {name: ImageLocality}]
            # 100 times the usual weights, so that the extender's scores only break ties.
            enabled:
              - {name: TaintToleration, weight: 300}
              - {name: NodeAffinity, weight: 200}
              - {name: InterPodAffinity, weight: 200}
              - {name: PodTopologySpread, weight: 200}
    # A sample of the nodes could miss the one card with room.
    percentageOfNodesToScore: 100
    # Bounds how long a requeued pod waits for its next attempt.
    podMaxBackoffSeconds: 4
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        prioritizeVerb: prioritize
        weight: 1
        preemptVerb: preempt
        bindVerb: bind
        nodeCacheCapable: true
        httpTimeout: 30s
        managedResources:
          # The extender must see full nodes too, so that it can say how much memory is missing.
          - {name: tranche.dev/slices, ignoredByScheduler: true}
          - {name: tranche.dev/claimed-slices, ignoredByScheduler: true}
