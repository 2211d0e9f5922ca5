# The verdicts of `braid top`, over five minutes. Ranks are compared with the median of all, so where
# unlike jobs share a Prometheus, give each a copy of these rules with a selector of its own.
groups:
  - name: braid
    rules:
      - record: process:braid_wait:rate5m
        expr: >
          sum without (peer, address, interface, direction)
          (rate(braid_peer_network_wait_seconds_total[5m]) + rate(braid_peer_late_wait_seconds_total[5m])) > 0
      - record: process:braid_receive_late_wait:rate5m
        expr: >
          sum without (peer, address, interface, direction)
          (rate(braid_peer_late_wait_seconds_total{direction="receive"}[5m]))
      - record: process:braid_receive_network_wait:rate5m
        expr: >
          sum without (peer, address, interface, direction)
          (rate(braid_peer_network_wait_seconds_total{direction="receive"}[5m]))
      - record: process:braid_receive_bytes_per_busy_second:rate5m
        expr: >
          sum without (peer, address, interface, direction) (rate(braid_peer_bytes_total{direction="receive"}[5m]))
          / (process:braid_receive_network_wait:rate5m > 0)
      - record: braid_late_margin:rate5m
        expr: clamp_min(0.25 * quantile(0.5, process:braid_wait:rate5m), 0.25)

      - alert: BraidSlowHost
        for: 5m
        expr: >
          process:braid_receive_bytes_per_busy_second:rate5m
            < 0.65 * scalar(quantile(0.5, process:braid_receive_bytes_per_busy_second:rate5m))
          and process:braid_receive_network_wait:rate5m
            > 0.25 + scalar(quantile(0.5, process:braid_receive_network_wait:rate5m))
          and process:braid_receive_network_wait:rate5m > 3 * process:braid_receive_late_wait:rate5m
        labels: {severity: warning, cause: slow_link}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} receives far more slowly than the other ranks"
      # Everyone waits for a neighbour, so the rank that waits least is the cause.
      - alert: BraidSlowHost
        for: 5m
        expr: >
          bottomk(1,
            process:braid_wait:rate5m + scalar(braid_late_margin:rate5m)
              < scalar(quantile(0.5, process:braid_wait:rate5m))
            and process:braid_receive_late_wait:rate5m + scalar(braid_late_margin:rate5m)
              < scalar(quantile(0.5, process:braid_receive_late_wait:rate5m))
            unless braid_counters_age_seconds > 3)
        labels: {severity: warning, cause: late}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} posts late, and the other ranks wait for it"
      - alert: BraidStalled
        expr: max without (address, interface, direction) (braid_peer_stalled_seconds) > 120
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} has completed nothing with {{ $labels.peer }} for two minutes"
      - alert: BraidProcessFrozen
        expr: braid_counters_age_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} is stopped, or starved of CPU"
      - alert: BraidExporterBlind
        for: 5m
        expr: braid_exporter_blind == 1
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.node }} cannot see jobs: it needs hostPID, SYS_PTRACE and DAC_READ_SEARCH"
