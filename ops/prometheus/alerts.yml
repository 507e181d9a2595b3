# Tidepost's alerts. docs/deployment.md has a table of them.
#
# Every number that you may want to change is on a line marked "threshold". Times in an expression are
# in seconds. alerts.test.yml expects the values that are here.
#
# Each runbook_url is relative to the root of the source tree. To point them at your copy of the manual:
#   sed -i 's|url: docs/|url: https://git.example/tidepost/docs/|' alerts.yml
groups:
  - name: tidepost-servers
    rules:
      - alert: TidepostServerDown
        expr: up{job="tidepost"} == 0
        for: 2m  # threshold
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: >-
            Prometheus cannot scrape it. Its peers queue what they have for it. Run `tidepost status`
            there. If the server is stopped, read the end of its log, and start it.
          runbook_url: docs/runbook.md#a-server-is-down

      # Until its data is open, a server has no queue or link metrics for the other alerts to see.
      - alert: TidepostServerStillStarting
        expr: tidepost_state{state="starting"} == 1
        for: 10m  # threshold
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has not finished starting"
          description: >-
            It runs, but has not opened its data, so it takes no writes and has no links. Read its log,
            and look for a slow disk. `tidepost health` there exits 0 once it is ready.
          runbook_url: docs/runbook.md#a-server-is-down

      - alert: TidepostServerRecovering
        expr: tidepost_state{state="recovering"} == 1
        for: 5m  # threshold
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has lost data, and is still recovering"
          description: >-
            It commits nothing to the streams that it hosts until it has met every peer. `tidepost status`
            there names those that it waits for. If one will not come, run `tidepost restore --finish`.
          runbook_url: docs/runbook.md#a-lost-directory

      - alert: TidepostDiskNearlyFull
        expr: |
          tidepost_disk_free_bytes - tidepost_disk_reserve_bytes
            < 1024 ^ 3  # threshold
          unless ignoring (state) tidepost_state{state="disk_full"} == 1
        for: 5m  # threshold
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B left above its disk reserve"
          description: >-
            At limits.min_free_disk it will refuse new data. Free some space, or grow the disk.
            `tidepost queue shape` there shows how much of the data is backlog.
          runbook_url: docs/runbook.md#a-full-disk

      # A server can go in and out of the next two states, so each alert stays on for a while after.
      - alert: TidepostDiskFull
        expr: max_over_time(tidepost_state{state="disk_full"}[5m]) == 1  # threshold
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} refuses new data, because its disk is full"
          description: >-
            Writes get 507, and peers keep what they have for it. Free some space, and it goes on by
            itself. `tidepost status` there shows the state.
          runbook_url: docs/runbook.md#a-full-disk

      - alert: TidepostDiskFailed
        expr: max_over_time(tidepost_state{state="failed"}[5m]) == 1  # threshold
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} failed to write to its disk"
          description: >-
            It acknowledges nothing until a write succeeds. Run `tidepost status` there for the cause, and
            read the kernel's log. Once the disk is sound, run `tidepost verify`.
          runbook_url: docs/runbook.md#a-failed-disk

      # A peer that is away as expected is no excuse, since writes would soon be refused.
      - alert: TidepostQuotaNearlyUsed
        expr: |
          sum without (queue) (tidepost_queue_bytes{queue=~"outbound|unsettled|dead"})
            / ignoring (peer) group_left () tidepost_outbound_limit_bytes
            > 0.8  # threshold
        for: 5m  # threshold
        labels:
          severity: warning
        annotations:
          summary: "The queue for {{ $labels.peer }} at {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: >-
            At limits.outbound_bytes, writes for this host are refused. Dead letters count too. Run
            `tidepost queue shape` and `tidepost queue list --dead` there. Restore the link, or raise the
            limit and reload.
          runbook_url: docs/runbook.md#a-growing-backlog

      - alert: TidepostWritesRefused
        expr: increase(tidepost_refused_total{reason=~"queue_full|stream_full"}[5m]) > 0  # threshold
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} refuses writes, because a queue or a stream is full"
          description: >-
            What waits for one peer has reached limits.outbound_bytes or limits.untrimmed_bytes, so writes
            get 429. Run `tidepost status` there to see which. Restore that link, or raise the limit and reload.
          runbook_url: docs/runbook.md#a-growing-backlog

      - alert: TidepostRelayFull
        expr: increase(tidepost_refused_total{reason="relay_full"}[15m]) > 0  # threshold
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} carries no more, because its relay store is full"
          description: >-
            It keeps limits.relay_bytes for other servers, so the rest waits at its origins. Nothing is lost. Run
            `tidepost status` there. Restore the links that lead on, or raise the limit and reload.
          runbook_url: docs/runbook.md#a-full-relay

      - alert: TidepostDeadLetters
        expr: |
          sum without (peer, queue) (tidepost_queue_depth{queue="dead"})
            > 0  # threshold
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} holds dead letters: {{ $value | humanize }}"
          description: >-
            It accepted these deltas, and no host is known to have committed them. Run `tidepost queue list --dead`
            there for the reasons, and `tidepost queue show ID` for one of them. Once the cause is gone,
            run `tidepost queue requeue ID`.
          runbook_url: docs/runbook.md#dead-letters

      - alert: TidepostStreamBroken
        expr: tidepost_broken_streams > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has broken streams: {{ $value | humanize }}"
          description: >-
            These copies take no more records. Run `tidepost status` there for their names, and then
            `tidepost verify STREAM` there and at the host.
          runbook_url: docs/runbook.md#a-broken-stream

      - alert: TidepostDamage
        expr: tidepost_damaged_places > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has damage on its disk that is not mended"
          description: >-
            The scrub cannot read some records. Run `tidepost verify` there, which names them and what to do.
          runbook_url: docs/runbook.md#a-damaged-file

  # The `unless` with tidepost_expect_offline_seconds keeps each of these quiet within the peer's
  # expect_offline. A former peer has no such series, so its backlog is not excused.
  - name: tidepost-peers
    rules:
      - alert: TidepostBacklogOld
        expr: |
          tidepost_queue_oldest_age_seconds{queue=~"outbound|unsettled|follower"}
            > 15 * 60  # threshold
          unless tidepost_queue_oldest_age_seconds <= ignoring (queue) group_left () tidepost_expect_offline_seconds
        labels:
          severity: warning
        annotations:
          summary: "Deltas at {{ $labels.instance }} have waited {{ $value | humanizeDuration }} for {{ $labels.peer }}"
          description: >-
            They are in the {{ $labels.queue }} queue. Run `tidepost status` there for the reason, and
            `tidepost queue shape` for the size. If the peer is held, run `tidepost peer release {{ $labels.peer }}`.
            Once it is back, `tidepost queue drain --peer {{ $labels.peer }}` waits until it has everything.
          runbook_url: docs/runbook.md#a-growing-backlog

      # What a host sent just before it went away waits for its notice. A pause is not the peer's absence.
      - alert: TidepostInboundBacklogOld
        expr: |
          tidepost_queue_oldest_age_seconds{queue="inbound"}
            > 5 * 60  # threshold
          unless (
            tidepost_queue_oldest_age_seconds <= ignoring (queue) group_left () tidepost_expect_offline_seconds
            unless ignoring (peer, queue) tidepost_paused == 1
          )
        labels:
          severity: warning
        annotations:
          summary: "Deltas from {{ $labels.peer }} have waited {{ $value | humanizeDuration }} to be committed at {{ $labels.instance }}"
          description: >-
            They are on its disk, and it is not applying them. Run `tidepost status` there. If applying is
            paused, run `tidepost queue resume`.
          runbook_url: docs/runbook.md#a-growing-backlog

      # A peer that is reached by relay or bundle needs no link. Its backlog, and the link to its relay, have alerts.
      - alert: TidepostLinkDown
        expr: |
          tidepost_link_down_seconds
            > 5 * 60  # threshold
          and tidepost_link_up == 0
          unless tidepost_link_optional == 1
          unless tidepost_link_held == 1
          unless tidepost_link_down_seconds <= tidepost_expect_offline_seconds
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has had no link to {{ $labels.peer }} for {{ $value | humanizeDuration }}"
          description: >-
            Run `tidepost status` there for the last error. Once the cause is gone,
            `tidepost peer retry {{ $labels.peer }}` dials at once.
          runbook_url: docs/runbook.md#a-link-is-down

      - alert: TidepostLinkStalled
        expr: |
          tidepost_link_down_seconds
            > 2 * 60  # threshold
          and tidepost_link_stalled == 1
          unless tidepost_link_held == 1
          unless tidepost_link_down_seconds <= tidepost_expect_offline_seconds
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.peer }} has not acked {{ $labels.instance }} for {{ $value | humanizeDuration }}"
          description: >-
            They are connected, and only the oldest message is resent. Run `tidepost status` at both ends,
            and look at the peer's disk. Once the cause is gone, `tidepost peer retry {{ $labels.peer }}`
            resends at once.
          runbook_url: docs/runbook.md#a-stalled-link

      - record: tidepost:ack_latency_seconds:p90
        expr: histogram_quantile(0.9, rate(tidepost_ack_latency_seconds_bucket[10m]))  # threshold

      # 5 s is the default api.wait, after which a write is answered "queued". The count keeps one late
      # ack on a quiet link from raising the alert.
      - alert: TidepostAcksSlow
        expr: |
          tidepost:ack_latency_seconds:p90
            > 5  # threshold
          and increase(tidepost_ack_latency_seconds_count[10m]) >= 10  # threshold
          unless tidepost_link_held == 1
          unless tidepost:ack_latency_seconds:p90 <= tidepost_expect_offline_seconds
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.peer }} is slow to ack {{ $labels.instance }}"
          description: >-
            One ack in ten takes about {{ $value | humanizeDuration }} or more. An ack waits for the line and for
            the peer's disk. Run `tidepost status` there for the window and the ack delay, and look at
            tidepost_sync_duration_seconds at the peer.
          runbook_url: docs/runbook.md#slow-acks

  # Each is raised by the member that knows. Only the coordinator has the series of queues and links, so the
  # alerts above are quiet on a standby.
  - name: tidepost-clusters
    rules:
      - alert: TidepostClusterWritesWait
        expr: tidepost_cluster_waits_for > 0
        for: 1m  # threshold
        labels:
          severity: critical
        annotations:
          summary: "Writes at {{ $labels.instance }} wait for a member that does not answer"
          description: >-
            They get 503, and peers keep what they have for it. `tidepost cluster status` there names the member.
            Start it, or if it is gone for good, run `tidepost cluster remove MEMBER`.
          runbook_url: docs/runbook.md#a-cluster-takes-no-writes

      - alert: TidepostClusterNoCoordinator
        expr: tidepost_cluster_hears_coordinator == 0
        for: 3m  # threshold
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} hears no coordinator"
          description: >-
            No member has taken the role, or the one that has it cannot reach this one, or this one has been
            removed. Run `tidepost cluster status` on each member.
          runbook_url: docs/runbook.md#a-cluster-has-no-coordinator

      - alert: TidepostClusterOneCopy
        expr: tidepost_cluster_in_sync == 1 and tidepost_cluster_coordinator == 1
        for: 10m  # threshold
        labels:
          severity: warning
        annotations:
          summary: "Only {{ $labels.instance }} holds what its cluster acknowledges"
          description: >-
            The cluster does not survive the loss of this machine. Start the other members, or add one with
            `tidepost cluster invite MEMBER`.
          runbook_url: docs/runbook.md#a-member-is-not-in-sync

      - alert: TidepostClusterMemberOutOfSync
        expr: tidepost_cluster_member_in_sync == 0
        for: 15m  # threshold
        labels:
          severity: warning
        annotations:
          summary: "The member {{ $labels.member }} is not in sync with {{ $labels.instance }}"
          description: >-
            It cannot take over. `tidepost cluster status` at the coordinator shows its link and its lag. If it is
            gone for good, run `tidepost cluster remove {{ $labels.member }}`.
          runbook_url: docs/runbook.md#a-member-is-not-in-sync

      - alert: TidepostClusterRoleLogDown
        expr: tidepost_cluster_role_log_up == 0
        for: 3m  # threshold
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot reach its role log"
          description: >-
            Nothing can fail over, and the next member that fails stops all writes. `tidepost cluster status` there
            gives the cause. Bring back the witness or etcd, or the way to it.
          runbook_url: docs/runbook.md#the-role-log-is-out-of-reach
