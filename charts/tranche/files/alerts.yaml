groups:
  - name: tranche
    rules:
      - alert: TrancheHasNoLeader
        expr: absent(tranche_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No pod with a share of a GPU can be placed.
          description: No replica of Tranche's operator leads, or none is scraped. Run `tranche doctor`.
      - alert: TrancheAgentDown
        expr: up{job="tranche-node-metrics"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent {{ $labels.pod }} does not answer.
          description: Its node takes no pods, and limits there are not audited. Run `tranche doctor`.
      - alert: TrancheNodeNotReady
        # A node that has had no cards for a day is taken to have no GPU.
        expr: |
          tranche_node_ready{reason!~"NoCardsChosen|Maintenance|NoDriver"} == 0
          or (tranche_node_ready{reason="NoDriver"} == 0 and on (node) last_over_time(tranche_card_capacity_bytes[1d]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} offers no card: {{ $labels.reason }}."
          description: "`kubectl describe gpunode {{ $labels.node }}` gives the cause and the fix."
      - alert: TrancheCardFailed
        expr: tranche_card_withheld{reason=~"Unhealthy|Lost"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.card }} on {{ $labels.node }} has been withdrawn: {{ $labels.reason }}."
          description: It needs a reset or a reboot. Pods of Deployments and StatefulSets are evicted from it in time, and others stay until they are deleted.
      - alert: TrancheAuditStalled
        expr: tranche_audit_age_seconds > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Limits on {{ $labels.node }} are not being audited.
          description: The driver is not answering the agent. Check nvidia-smi and the kernel's log there.
      - alert: TrancheLimitNotInForce
        expr: min by (node, namespace, pod) (tranche_pod_limit_in_force) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The GPU memory limit of {{ $labels.namespace }}/{{ $labels.pod }} is not in force.
          description: Run `tranche why {{ $labels.namespace }}/{{ $labels.pod }}`.
      - alert: TrancheUnbookedUse
        expr: tranche_card_unbooked_use_bytes / tranche_card_capacity_bytes > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Something with no share holds over 5% of {{ $labels.card }} on {{ $labels.node }}.
          description: Pods there may run out of memory within their limits. Find it with nvidia-smi on the node.
      - alert: TranchePodKeepsHittingItsLimit
        expr: sum by (namespace, pod) (rate(tranche_pool_refusals_total[10m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps being refused GPU memory."
          description: "`tranche why {{ $labels.namespace }}/{{ $labels.pod }}` suggests a size."
      - alert: TranchePodWaitsLong
        expr: max(tranche_longest_wait_seconds) > 3600
        labels: {severity: info}
        annotations:
          summary: A pod has waited over an hour for GPU memory.
          description: "`tranche top -A` shows which, and why."
      - alert: TrancheWebhookSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(tranche_webhook_duration_seconds_bucket[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Tranche's webhook takes over a second.
          description: Pods with shares cannot be created if it takes ten. Check the operator's CPU, and the API server.
      - alert: TrancheCertificateExpiring
        expr: min(tranche_certificate_expiry_timestamp_seconds) - time() < 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The certificate of Tranche's webhook expires within an hour.
          description: The operator has not been able to renew it. Its log says why.
