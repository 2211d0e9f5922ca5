# The verdicts of `braid top`, over five minutes. A host's ranks are summed, and a host is compared with
# the median host of its own job. A link leads from `peer` to `host`, and is measured by its receiver.
groups:
  - name: braid
    rules:
      # Where half of the hosts have stalled, the cause is the one that is waited for and has nothing pending.
      - record: job:braid_stalled
        expr: avg by (job_id) (max by (job_id, host) (braid_peer_stalled_seconds{job_id!=""}) > bool 120) >= 0.5
      - record: job:braid_held_up
        expr: job:braid_stalled or max by (job_id) (braid_counters_age_seconds) > 30
      - record: host:braid_idle_in_stall
        expr: >
          sum by (job_id, host) (braid_peer_pending_requests) == 0
          and on (job_id, host) label_replace(max by (job_id, peer) (braid_peer_stalled_seconds) > 120, "host", "$1", "peer", "(.*)")
          and on (job_id) job:braid_stalled
          unless on (job_id) braid_counters_age_seconds > 30

      # A link with under a tenth of the bytes of its receiver's busiest has only small messages.
      - record: link:braid_bytes:rate5m
        expr: sum by (job_id, host, peer) (rate(braid_peer_bytes_total{direction="receive", job_id!="", peer!="(others)"}[5m]))
      - record: link:braid_network_wait:rate5m
        expr: >
          sum by (job_id, host, peer) (rate(braid_peer_network_wait_seconds_total{direction="receive"}[5m]))
          and link:braid_bytes:rate5m > on (job_id, host) group_left () 0.1 * max by (job_id, host) (link:braid_bytes:rate5m)
      - record: link:braid_wire_bytes:rate5m
        expr: >
          link:braid_bytes:rate5m
          - sum by (job_id, host, peer) (rate(braid_peer_saved_bytes_total{direction="receive"}[5m]))
          and link:braid_network_wait:rate5m
      - record: link:braid_late_wait:rate5m
        expr: >
          sum by (job_id, host, peer) (rate(braid_peer_late_wait_seconds_total{direction="receive"}[5m]))
          and link:braid_network_wait:rate5m
      - record: receiver:braid_rate:rate5m
        expr: >
          sum by (job_id, host) (link:braid_wire_bytes:rate5m) / sum by (job_id, host) (link:braid_network_wait:rate5m)
      - record: sender:braid_rate:rate5m
        expr: >
          sum by (job_id, peer) (link:braid_wire_bytes:rate5m) / sum by (job_id, peer) (link:braid_network_wait:rate5m)
      - record: receiver:braid_slow:rate5m
        expr: >
          receiver:braid_rate:rate5m < on (job_id) group_left () 0.65 * quantile by (job_id) (0.5, receiver:braid_rate:rate5m)
          and sum by (job_id, host) (link:braid_network_wait:rate5m) > on (job_id) group_left ()
            0.25 + quantile by (job_id) (0.5, sum by (job_id, host) (link:braid_network_wait:rate5m))
          and sum by (job_id, host) (link:braid_network_wait:rate5m) > 1.5 * sum by (job_id, host) (link:braid_late_wait:rate5m)
      - record: sender:braid_slow:rate5m
        expr: >
          sender:braid_rate:rate5m < on (job_id) group_left () 0.65 * quantile by (job_id) (0.5, sender:braid_rate:rate5m)
          and sum by (job_id, peer) (link:braid_network_wait:rate5m) > on (job_id) group_left ()
            0.25 + quantile by (job_id) (0.5, sum by (job_id, peer) (link:braid_network_wait:rate5m))
          and sum by (job_id, peer) (link:braid_network_wait:rate5m) > 1.5 * sum by (job_id, peer) (link:braid_late_wait:rate5m)
      # Jobs that meet on a link each get only their share of it.
      - record: host:braid_busy:rate5m
        expr: sum by (job_id, host, node) (rate(braid_peer_messages_total{job_id!=""}[5m])) > 0
      - record: host:braid_jobs:rate5m
        expr: >
          max by (job_id, host)
          (0 * host:braid_busy:rate5m + on (host, node) group_left () count by (host, node) (host:braid_busy:rate5m))
      - record: link:braid_share_of_median:rate5m
        expr: >
          link:braid_wire_bytes:rate5m / link:braid_network_wait:rate5m
            / on (job_id) group_left () quantile by (job_id) (0.5, receiver:braid_rate:rate5m)
      - record: link:braid_slow:rate5m
        expr: >
          link:braid_share_of_median:rate5m * on (job_id, host) group_left () host:braid_jobs:rate5m < 0.65
          and (link:braid_network_wait:rate5m and on (job_id, host) receiver:braid_slow:rate5m
            or link:braid_network_wait:rate5m and on (job_id, peer) sender:braid_slow:rate5m)
          unless link:braid_share_of_median:rate5m
            * on (job_id, peer) group_left () label_replace(host:braid_jobs:rate5m, "peer", "$1", "host", "(.*)") >= 0.65
          unless on (job_id) job:braid_held_up
      # A host with more slow links than any other is their cause.
      - record: host:braid_slow_links:rate5m
        expr: >
          sum by (job_id, host) (count by (job_id, host) (link:braid_slow:rate5m)
            or label_replace(count by (job_id, peer) (link:braid_slow:rate5m), "host", "$1", "peer", "(.*)"))
      - record: host:braid_most_slow_links:rate5m
        expr: host:braid_slow_links:rate5m == on (job_id) group_left () max by (job_id) (host:braid_slow_links:rate5m)
      - record: link:braid_slow_alone:rate5m
        expr: link:braid_slow:rate5m and on (job_id) count by (job_id) (host:braid_most_slow_links:rate5m) > 1
      # Of one link's ends, the slow one has a queue that also delays its other neighbour. These round
      # trips are measured by senders, so here `host` sends to `peer`.
      - record: path:braid_round_trip:avg5m
        expr: >
          max by (job_id, host, peer) (avg_over_time(braid_peer_round_trip_seconds{direction="send"}[5m]))
          and sum by (job_id, host, peer) (rate(braid_peer_bytes_total{direction="send"}[5m]))
            > on (job_id, host) group_left () 0.1 * max by (job_id, host)
            (sum by (job_id, host, peer) (rate(braid_peer_bytes_total{direction="send"}[5m])))
      - record: link:braid_round_trip_before:avg5m
        expr: >
          0 * link:braid_slow_alone:rate5m + on (job_id, peer) group_left ()
            min by (job_id, peer) (path:braid_round_trip:avg5m)
      - record: link:braid_round_trip_after:avg5m
        expr: >
          0 * link:braid_slow_alone:rate5m + on (job_id, host) group_left ()
            min by (job_id, host) (path:braid_round_trip:avg5m)
      - record: link:braid_round_trip:avg5m
        expr: >
          0 * link:braid_slow_alone:rate5m + on (job_id, host) group_left ()
            label_replace(max by (job_id, peer) (path:braid_round_trip:avg5m), "host", "$1", "peer", "(.*)")
      - record: link:braid_queue_at_receiver:avg5m
        expr: >
          link:braid_round_trip_after:avg5m > 3 * link:braid_round_trip_before:avg5m > 0.4 * link:braid_round_trip:avg5m
          and link:braid_round_trip:avg5m > 3 * link:braid_round_trip_before:avg5m
      - record: link:braid_queue_at_sender:avg5m
        expr: >
          link:braid_round_trip_before:avg5m > 3 * link:braid_round_trip_after:avg5m > 0.4 * link:braid_round_trip:avg5m
          and link:braid_round_trip:avg5m > 3 * link:braid_round_trip_after:avg5m

      # Everyone waits for a neighbour, so the late host is the one whose receives wait least. One that is
      # only backed up waits that much longer for its sends, and nobody waits for it. One whose bytes only
      # arrive faster waits as long for its peers.
      - record: host:braid_wait:rate5m
        expr: >
          sum by (job_id, host)
          (rate(braid_peer_network_wait_seconds_total[5m]) + rate(braid_peer_late_wait_seconds_total[5m]))
          and on (job_id, host) link:braid_bytes:rate5m > 0
      - record: host:braid_receive_wait:rate5m
        expr: >
          sum by (job_id, host) (rate(braid_peer_network_wait_seconds_total{direction="receive"}[5m])
            + rate(braid_peer_late_wait_seconds_total[5m]))
          and host:braid_wait:rate5m
      - record: host:braid_receive_wait_share:rate5m
        expr: host:braid_receive_wait:rate5m / (sum by (job_id, host) (braid_peer_comms{direction="receive"}) > 0)
      - record: host:braid_late_wait:rate5m
        expr: sum by (job_id, host) (link:braid_late_wait:rate5m)
      - record: job:braid_late_margin:rate5m
        expr: clamp_min(0.4 * quantile by (job_id) (0.5, host:braid_receive_wait:rate5m), 0.25)
      - record: host:braid_spared_wait:rate5m
        expr: >
          quantile by (job_id) (0.5, host:braid_receive_wait:rate5m) - on (job_id) group_right () host:braid_receive_wait:rate5m
          > on (job_id) group_left () job:braid_late_margin:rate5m
      - record: host:braid_late:rate5m
        expr: >
          (quantile by (job_id) (0.5, host:braid_wait:rate5m) - on (job_id) group_right () host:braid_wait:rate5m)
            > host:braid_spared_wait:rate5m / 2
          and (quantile by (job_id) (0.5, host:braid_late_wait:rate5m) - on (job_id) group_right () host:braid_late_wait:rate5m) > 0.25
          and sum by (job_id, host) (rate(braid_peer_network_wait_seconds_total{direction="send"}[5m]))
            / sum by (job_id, host) (braid_peer_comms{direction="send"})
            <= on (job_id) group_left () 0.8 * quantile by (job_id) (0.5, host:braid_receive_wait_share:rate5m)
          and sum by (job_id, host) (increase(braid_peer_messages_total{direction="receive"}[5m])) >= 100
          and host:braid_receive_wait_share:rate5m < on (job_id) group_left ()
            0.6 * quantile by (job_id) (0.5, host:braid_receive_wait_share:rate5m)
          and on (job_id, host) label_replace(sum by (job_id, peer) (link:braid_late_wait:rate5m), "host", "$1", "peer", "(.*)")
            > on (job_id) group_left () job:braid_late_margin:rate5m / 2
          unless on (job_id) (job:braid_held_up or link:braid_slow:rate5m)

      - record: host:braid_suspect
        expr: >
          label_replace(count by (job_id, host) (host:braid_idle_in_stall
            or host:braid_late:rate5m and on (job_id) count by (job_id) (host:braid_late:rate5m) == 1
          ), "cause", "late", "", "")
          or label_replace(count by (job_id, host) (
            host:braid_most_slow_links:rate5m unless on (job_id) link:braid_slow_alone:rate5m
            or link:braid_queue_at_receiver:avg5m
            or label_replace(link:braid_queue_at_sender:avg5m, "host", "$1", "peer", "(.*)")
          ), "cause", "slow_link", "", "")

      # In a pod the host's name is the pod's, so the node is added.
      - alert: BraidSlowHost
        for: 5m
        expr: >
          host:braid_suspect * on (job_id, host) group_left (node) topk by (job_id, host) (1, braid_process_info)
          or on (job_id, host) host:braid_suspect
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.host }}{{ if and $labels.node (ne $labels.node $labels.host) }} on {{ $labels.node }}{{ end }} holds up job {{ $labels.job_id }}:
            {{ if eq $labels.cause "late" }}it posts late{{ else }}its link is slow{{ end }}
      - alert: BraidSlowLink
        for: 5m
        expr: link:braid_slow_alone:rate5m unless (link:braid_queue_at_receiver:avg5m or link:braid_queue_at_sender:avg5m)
        labels: {severity: warning}
        annotations:
          summary: >-
            The link from {{ $labels.peer }} to {{ $labels.host }} holds up job {{ $labels.job_id }}.
            The counters cannot tell which end is slow, and braid survey can
      # The peer may be saving a checkpoint. Only bytes that have begun to arrive, and stopped, are critical.
      - record: link:braid_stuck
        expr: >
          max by (job_id, node, host, peer) (braid_peer_stalled_seconds{direction="receive"} > 120
            and rate(braid_peer_network_wait_seconds_total[2m]) > 0.9 and rate(braid_peer_bytes_total[2m]) == 0)
      - alert: BraidStalled
        expr: max by (job_id) (braid_peer_stalled_seconds) > 120 unless on (job_id) link:braid_stuck
        labels: {severity: warning, cause: peer}
        annotations:
          summary: Job {{ $labels.job_id }} has waited for a rank for two minutes, as it would for a checkpoint
      - alert: BraidStalled
        expr: link:braid_stuck
        labels: {severity: critical, cause: network}
        annotations:
          summary: >-
            A message from {{ $labels.peer }} to {{ $labels.host }}{{ if and $labels.node (ne $labels.node $labels.host) }} on {{ $labels.node }}{{ end }}
            has been on its way for two minutes
      - alert: BraidProcessFrozen
        expr: braid_counters_age_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: >-
            Process {{ $labels.pid }} of {{ $labels.host }}{{ if and $labels.node (ne $labels.node $labels.host) }} on {{ $labels.node }}{{ end }}
            is stopped, or starved of CPU
      - alert: BraidDataDamaged
        expr: sum by (job_id, node, host, interface, peer, address) (braid_peer_damaged_frames_total) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The path from {{ $labels.peer }} ({{ $labels.address }}) to {{ $labels.interface }} of
            {{ $labels.host }}{{ if and $labels.node (ne $labels.node $labels.host) }} on {{ $labels.node }}{{ end }} damages data. Braid sent it again
      - alert: BraidExporterBlind
        for: 5m
        expr: braid_exporter_blind == 1
        labels: {severity: warning}
        annotations:
          summary: The exporter on {{ or $labels.node $labels.instance }} cannot see jobs, and its log says why
