# For `promtool test rules`. Each alert has a series that must raise it and, where it has labels to
# tell them by, one that must not.
rule_files: [../../../charts/tranche/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: all is wrong
    interval: 1m
    input_series:
      - {series: 'tranche_pod_parking_state{pod="stuck", reason="NoRoom"}', values: 1x99}
      - {series: 'tranche_pod_parking_state{pod="idle", reason="Parked"}', values: 1x99}
      - {series: 'tranche_leader{pod="a"}', values: 0x60}
      - {series: 'up{job="tranche-node-metrics", pod="down"}', values: 0x60}
      - {series: 'up{job="tranche-node-metrics", pod="restarted"}', values: 1x48 0 0 1x10}
      - {series: 'tranche_node_ready{node="broken", reason="SelfTestFailed"}', values: 0x60}
      - {series: 'tranche_node_ready{node="lost", reason="NoDriver"}', values: _x5 0x55}
      - {series: 'tranche_card_capacity_bytes{node="lost", card="c"}', values: 100x4 stale}
      - {series: 'tranche_node_ready{node="cpu", reason="NoDriver"}', values: 0x60}
      - {series: 'tranche_node_ready{node="closed", reason="Maintenance"}', values: 0x60}
      - {series: 'tranche_card_withheld{card="bad", reason="Lost"}', values: 1x60}
      - {series: 'tranche_card_withheld{card="mig", reason="Mig"}', values: 1x60}
      - {series: 'tranche_audit_age_seconds{node="hung"}', values: 0+60x60}
      - {series: 'tranche_audit_age_seconds{node="idle"}', values: 5x60}
      - {series: 'tranche_pod_limit_in_force{pod="cheat", reason="Uncounted"}', values: 0x60}
      - {series: 'tranche_pod_limit_in_force{pod="good", reason="Guard"}', values: 1x60}
      - {series: 'tranche_card_capacity_bytes{card="taken"}', values: 100x60}
      - {series: 'tranche_card_unbooked_use_bytes{card="taken"}', values: 6x60}
      - {series: 'tranche_card_capacity_bytes{card="display"}', values: 100x60}
      - {series: 'tranche_card_unbooked_use_bytes{card="display"}', values: 1x60}
      - {series: 'tranche_pool_refusals_total{pod="tight"}', values: 0+1x60}
      - {series: 'tranche_pool_refusals_total{pod="once"}', values: 0x44 3x15}
      - {series: tranche_longest_wait_seconds, values: 1000+60x60}
      - {series: 'tranche_webhook_duration_seconds_bucket{le="1.0"}', values: 0+90x60}
      - {series: 'tranche_webhook_duration_seconds_bucket{le="10.0"}', values: 0+100x60}
      - {series: 'tranche_webhook_duration_seconds_bucket{le="+Inf"}', values: 0+100x60}
      - {series: tranche_certificate_expiry_timestamp_seconds, values: 5000x60}
    promql_expr_test:
      - expr: count by (alertname, node, card, pod) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {value: 1, labels: '{alertname="TrancheHasNoLeader"}'}
          - {value: 1, labels: '{alertname="TrancheAgentDown", pod="down"}'}
          - {value: 1, labels: '{alertname="TrancheNodeNotReady", node="broken"}'}
          - {value: 1, labels: '{alertname="TrancheNodeNotReady", node="lost"}'}
          - {value: 1, labels: '{alertname="TrancheCardFailed", card="bad"}'}
          - {value: 1, labels: '{alertname="TrancheAuditStalled", node="hung"}'}
          - {value: 1, labels: '{alertname="TrancheLimitNotInForce", pod="cheat"}'}
          - {value: 1, labels: '{alertname="TrancheUnbookedUse", card="taken"}'}
          - {value: 1, labels: '{alertname="TranchePodKeepsHittingItsLimit", pod="tight"}'}
          - {value: 1, labels: '{alertname="TranchePodHasNoRoom", pod="stuck"}'}
          - {value: 1, labels: '{alertname="TranchePodWaitsLong"}'}
          - {value: 1, labels: '{alertname="TrancheWebhookSlow"}'}
          - {value: 1, labels: '{alertname="TrancheCertificateExpiring"}'}

  - name: all is well, through a change of leader
    interval: 1m
    input_series:
      - {series: 'tranche_leader{pod="a"}', values: 1x47 0x12}
      - {series: 'tranche_leader{pod="b"}', values: 0x50 1x9}
      - {series: tranche_longest_wait_seconds, values: 0+60x60}
      - {series: 'tranche_webhook_duration_seconds_bucket{le="1.0"}', values: 0+100x60}
      - {series: 'tranche_webhook_duration_seconds_bucket{le="+Inf"}', values: 0+100x60}
      - {series: tranche_certificate_expiry_timestamp_seconds, values: 4000000x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 50m, exp_samples: []}
