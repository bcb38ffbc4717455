rule_files: [../../../charts/tranche/files/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tranche_booked_byte_seconds_total{namespace="a", node="1"}', values: 0+600x10}
      - {series: 'tranche_booked_byte_seconds_total{namespace="a", node="2"}', values: 0+600x10}
      - {series: 'tranche_booked_byte_seconds_total{namespace="b", node="1"}', values: 0+300x10}
      - {series: 'tranche_used_byte_seconds_total{namespace="a", node="1"}', values: 0+360x10}
      - {series: 'tranche_burst_byte_seconds_total{namespace="a", node="1"}', values: 0+60x10}
      - {series: 'tranche_namespace_team{namespace="a", team="vision", since="0"}', values: 1x10}
      # As just after a change of leader.
      - {series: 'tranche_namespace_team{namespace="b", team="vision", since="0"}', values: 1x10}
      - {series: 'tranche_namespace_team{namespace="b", team="vision", since="9"}', values: 1x10}
    promql_expr_test:
      - expr: team:tranche_booked_byte_seconds:rate5m
        eval_time: 10m
        exp_samples: [{labels: 'team:tranche_booked_byte_seconds:rate5m{team="vision"}', value: 25}]
      - expr: team:tranche_wasted_byte_seconds:rate5m
        eval_time: 10m
        exp_samples: [{labels: 'team:tranche_wasted_byte_seconds:rate5m{team="vision"}', value: 20}]
  - name: a namespace that shows in two teams is counted once
    interval: 1m
    input_series:
      - {series: 'tranche_booked_byte_seconds_total{namespace="a"}', values: 0+600x10}
      - {series: 'tranche_namespace_team{namespace="a", team="old"}', values: 1x10}
      - {series: 'tranche_namespace_team{namespace="a", team="new"}', values: 1x10}
    promql_expr_test:
      - expr: sum(team:tranche_booked_byte_seconds:rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 10}]
