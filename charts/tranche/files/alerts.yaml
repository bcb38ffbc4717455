groups:
  - name: tranche
    rules:
      - alert: TrancheHasNoLeader
        expr: absent(tranche_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods that ask for a share of a GPU cannot be scheduled.
          description: No replica of Tranche's operator is the leader, or Prometheus is not scraping the operator. Run `tranche doctor`.
      - alert: TrancheAgentDown
        expr: up{job="tranche-node-metrics"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tranche's node agent {{ $labels.pod }} is not responding.
          description: No new pod can get a share on its node, and nothing checks that the pods there keep to their limits. Run `tranche doctor`.
      - alert: TrancheNodeNotReady
        # A node that has had no cards for a day is assumed to have no GPU.
        expr: |
          tranche_node_ready{reason!~"NoCardsChosen|Maintenance|NoDriver"} == 0
          or (tranche_node_ready{reason="NoDriver"} == 0 and on (node) last_over_time(tranche_card_capacity_bytes[1d]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot accept pods with a share of a GPU ({{ $labels.reason }})."
          description: Run `kubectl describe gpunode {{ $labels.node }}` to see the cause and the fix.
      - alert: TrancheCardFailed
        expr: tranche_card_withheld{reason=~"Unhealthy|Lost"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The card {{ $labels.card }} on {{ $labels.node }} has failed ({{ $labels.reason }}), and gets no new pods.
          description: Reset the card or reboot the node. Deployment and StatefulSet pods are evicted from it after the time set in operator.evictFromFailedCardAfter. Other pods stay until you delete them.
      - alert: TrancheAuditStalled
        expr: tranche_audit_age_seconds > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} has stopped checking that pods keep to their GPU memory limits.
          description: The NVIDIA driver is not responding to the agent. Check nvidia-smi and the kernel log on that node.
      - alert: TrancheLimitNotInForce
        expr: min by (node, namespace, pod) (tranche_pod_limit_in_force) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The GPU memory limit of {{ $labels.namespace }}/{{ $labels.pod }} is not being enforced.
          description: Run `tranche why {{ $labels.namespace }}/{{ $labels.pod }}` to see the cause.
      - alert: TrancheUnbookedUse
        expr: tranche_card_unbooked_use_bytes / tranche_card_capacity_bytes > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the card {{ $labels.card }} on {{ $labels.node }} is in use without having been booked.
          description: Pods on that card may run out of memory before they reach their limits. Run nvidia-smi on the node to find the process.
      - alert: TranchePodKeepsHittingItsLimit
        expr: sum by (namespace, pod) (rate(tranche_pool_refusals_total[10m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps reaching its GPU memory limit."
          description: Run `tranche why {{ $labels.namespace }}/{{ $labels.pod }}` for a suggested size.
      - alert: TranchePodHasNoRoom
        expr: max by (node, namespace, pod) (tranche_pod_parking_state{reason="NoRoom"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is parked, and its card has no room to wake it."
          description: Its program waits in a CUDA call. Run `tranche why {{ $labels.namespace }}/{{ $labels.pod }}` to see what would make room.
      - alert: TranchePodWaitsLong
        expr: max(tranche_longest_wait_seconds) > 3600
        labels: {severity: info}
        annotations:
          summary: A pod has waited over an hour for GPU memory.
          description: Run `tranche top -A` to see which pod it is, and why it is waiting.
      - alert: TrancheWebhookSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(tranche_webhook_duration_seconds_bucket[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of calls to Tranche's webhook take more than a second.
          description: If a call takes 10 seconds, the pod cannot be created. Check the operator's CPU usage and the API server's latency.
      - alert: TrancheCertificateExpiring
        expr: min(tranche_certificate_expiry_timestamp_seconds) - time() < 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The certificate of Tranche's webhook expires within an hour.
          description: The operator has not been able to renew it. Its log says why.
