# The rate of a counter of byte-seconds is the mean number of bytes. These are for graphs and alerts:
# `rate` leaves out the first seconds of each series, so bill with `tranche usage`.
groups:
  - name: tranche-teams
    rules:
      # Just after a namespace has moved, Prometheus can still have it in both teams.
      - record: namespace_team:tranche_namespace_team:max
        expr: topk by (namespace) (1, max by (namespace, team) (tranche_namespace_team))
      - record: namespace_team:tranche_booked_byte_seconds:rate5m
        expr: |
          sum by (namespace) (rate(tranche_booked_byte_seconds_total[5m]))
          * on (namespace) group_left (team) namespace_team:tranche_namespace_team:max
      - record: team:tranche_booked_byte_seconds:rate5m
        expr: sum by (team) (namespace_team:tranche_booked_byte_seconds:rate5m)
      - record: namespace_team:tranche_used_byte_seconds:rate5m
        expr: |
          sum by (namespace) (rate(tranche_used_byte_seconds_total[5m]))
          * on (namespace) group_left (team) namespace_team:tranche_namespace_team:max
      - record: team:tranche_used_byte_seconds:rate5m
        expr: sum by (team) (namespace_team:tranche_used_byte_seconds:rate5m)
      - record: namespace_team:tranche_burst_byte_seconds:rate5m
        expr: |
          sum by (namespace) (rate(tranche_burst_byte_seconds_total[5m]))
          * on (namespace) group_left (team) namespace_team:tranche_namespace_team:max
      - record: team:tranche_burst_byte_seconds:rate5m
        expr: sum by (team) (namespace_team:tranche_burst_byte_seconds:rate5m)
      - record: team:tranche_wasted_byte_seconds:rate5m
        expr: |
          team:tranche_booked_byte_seconds:rate5m + team:tranche_burst_byte_seconds:rate5m
          - team:tranche_used_byte_seconds:rate5m
