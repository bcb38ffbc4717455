apiVersion: v1
kind: ConfigMap
{{ include "tranche.metadata" (list . "tranche-scheduler" true) }}
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceName: tranche
      resourceNamespace: {{ .Release.Namespace | quote }}
      # Shorter than usual. The operator fences off a deposed leader, so an overlap does no harm.
      leaseDuration: 11s
      renewDeadline: 10s
      retryPeriod: 1s
    clientConnection: {qps: {{ .Values.scheduler.qps }}, burst: {{ mul 2 .Values.scheduler.qps }}}
    profiles:
      - schedulerName: tranche
    # A sample of the nodes could miss the one card with room.
    percentageOfNodesToScore: 100
    # Bounds how long a pod that is woken waits for its next turn.
    podMaxBackoffSeconds: 4
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        preemptVerb: preempt
        bindVerb: bind
        nodeCacheCapable: true
        httpTimeout: 30s
        managedResources:
          # The extender must see full nodes too, to say how much is missing.
          - {name: tranche.dev/slices, ignoredByScheduler: true}
