# For `promtool test rules`. Samples are a minute apart, and the first is at 0m.
# Each check lists all the alerts that fire at that time, so every other series in a test is seen to be quiet.
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: a server is down, and not for a restart or in another job
    interval: 1m
    input_series:
      - {series: 'up{job="tidepost", instance="gone"}', values: 1 0 0 0 1}
      - {series: 'up{job="tidepost", instance="restarted"}', values: 1 1 0 0 1}
      - {series: 'up{job="node", instance="other"}', values: 0x4}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="TidepostServerDown", instance="gone"}', value: 1}
      - {expr: *firing, eval_time: 4m, exp_samples: []}

  - name: a start that does not end
    interval: 1m
    input_series:
      - {series: 'tidepost_state{instance="stuck", state="starting"}', values: 1x10}
      - {series: 'tidepost_state{instance="slow", state="starting"}', values: 1x8 0 0}
      - {series: 'tidepost_state{instance="well", state="ready"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TidepostServerStillStarting", instance="stuck", state="starting"}', value: 1}

  - name: a disk nears its reserve, reaches it, and is freed
    interval: 1m
    input_series:
      - {series: 'tidepost_disk_free_bytes{instance="a"}', values: 6.1e9x5 6e9x5 5e9x1 9e9x10}
      - {series: 'tidepost_disk_reserve_bytes{instance="a"}', values: 5e9x25}
      - {series: 'tidepost_state{instance="a", state="disk_full"}', values: 0x11 1 1 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="TidepostDiskNearlyFull", instance="a"}', value: 1}
      - expr: *firing
        eval_time: 12m
        exp_samples: &full
          - {labels: '{alertname="TidepostDiskFull", instance="a", state="disk_full"}', value: 1}
      - {expr: *firing, eval_time: 17m, exp_samples: *full}
      - {expr: *firing, eval_time: 19m, exp_samples: []}

  - name: a short recovery, and one that waits for a peer
    interval: 1m
    input_series:
      - {series: 'tidepost_state{instance="a", state="recovering"}', values: 1 1 0 1x6 0x2}
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="TidepostServerRecovering", instance="a", state="recovering"}', value: 1}
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: a failed disk, seen in one scrape
    interval: 1m
    input_series:
      - {series: 'tidepost_state{instance="a", state="failed"}', values: 0 1 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 0m, exp_samples: []}
      - expr: *firing
        eval_time: 1m
        exp_samples: &failed
          - {labels: '{alertname="TidepostDiskFailed", instance="a", state="failed"}', value: 1}
      - {expr: *firing, eval_time: 5m, exp_samples: *failed}
      - {expr: *firing, eval_time: 7m, exp_samples: []}

  - name: an inbound backlog, which expect_offline excuses unless applying is paused
    interval: 1m
    input_series:
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="a", queue="inbound"}', values: 0+60x6 0x14}
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="ship", queue="inbound"}', values: 0+60x21}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="ship"}', values: 1200x21}
      - {series: 'tidepost_paused{instance="a"}', values: 0x9 1 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="TidepostInboundBacklogOld", instance="a", peer="a", queue="inbound"}', value: 1}
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples: &inbound
          - {labels: '{alertname="TidepostInboundBacklogOld", instance="a", peer="ship", queue="inbound"}', value: 1}
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 21m, exp_samples: *inbound}

  - name: writes are refused for a full queue, and not for other reasons
    interval: 1m
    input_series:
      - {series: 'tidepost_refused_total{instance="a", reason="queue_full"}', values: 0 0 1x10}
      - {series: 'tidepost_refused_total{instance="a", reason="unauthorized"}', values: 0+5x12}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="TidepostWritesRefused", instance="a", reason="queue_full"}', value: 1}
      - {expr: *firing, eval_time: 8m, exp_samples: []}

  - name: a relay turns away what it has no room for, and what it keeps is no backlog of its own
    interval: 1m
    input_series:
      - {series: 'tidepost_refused_total{instance="a", reason="relay_full"}', values: 0 0 1x20}
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="ship", queue="relay"}', values: 9000+60x22}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="TidepostRelayFull", instance="a", reason="relay_full"}', value: 1}
      - {expr: *firing, eval_time: 18m, exp_samples: []}

  - name: dead letters raise one alert for the server, and are no backlog
    interval: 1m
    input_series:
      - {series: 'tidepost_queue_depth{instance="a", peer="a", queue="dead"}', values: 0 0 2 0}
      - {series: 'tidepost_queue_depth{instance="a", peer="north", queue="dead"}', values: 0 1 1 0}
      - {series: 'tidepost_queue_depth{instance="a", peer="north", queue="outbound"}', values: 9x3}
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="north", queue="dead"}', values: 0 9000 9060 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 0m, exp_samples: []}
      - expr: *firing
        eval_time: 1m
        exp_samples: &dead
          - {labels: '{alertname="TidepostDeadLetters", instance="a"}', value: 1}
      - {expr: *firing, eval_time: 2m, exp_samples: *dead}
      - {expr: *firing, eval_time: 3m, exp_samples: []}

  - name: a broken stream
    interval: 1m
    input_series:
      - {series: 'tidepost_broken_streams{instance="a"}', values: 0 1}
    promql_expr_test:
      - {expr: *firing, eval_time: 0m, exp_samples: []}
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="TidepostStreamBroken", instance="a"}', value: 1}

  - name: damage that is not mended
    interval: 1m
    input_series:
      - {series: 'tidepost_damaged_places{instance="a"}', values: 0 1}
    promql_expr_test:
      - {expr: *firing, eval_time: 0m, exp_samples: []}
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="TidepostDamage", instance="a"}', value: 1}

  - name: a backlog in each queue, also for a peer that is held and for a former one
    interval: 1m
    input_series:
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="north", queue="outbound"}', values: 0+60x16 0}
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="north", queue="unsettled"}', values: 0+60x16 0}
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="north", queue="follower"}', values: 0+60x16 0}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="north"}', values: 0x17}
      - {series: 'tidepost_link_held{instance="a", peer="north"}', values: 1x17}
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="former", queue="outbound"}', values: 0+60x16 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="TidepostBacklogOld", instance="a", peer="north", queue="outbound"}', value: 1}
          - {labels: '{alertname="TidepostBacklogOld", instance="a", peer="north", queue="unsettled"}', value: 1}
          - {labels: '{alertname="TidepostBacklogOld", instance="a", peer="north", queue="follower"}', value: 1}
          - {labels: '{alertname="TidepostBacklogOld", instance="a", peer="former", queue="outbound"}', value: 1}
      - {expr: *firing, eval_time: 17m, exp_samples: []}

  - name: a backlog waits for expect_offline, at the server that set it
    interval: 1m
    input_series:
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="ship", queue="outbound"}', values: 0+60x61}
      - {series: 'tidepost_queue_oldest_age_seconds{instance="a", peer="ship", queue="follower"}', values: 0+30x61}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="ship"}', values: 3600x61}
      - {series: 'tidepost_expect_offline_seconds{instance="b", peer="ship"}', values: 86400x61}
    promql_expr_test:
      - {expr: *firing, eval_time: 60m, exp_samples: []}
    alert_rule_test:
      - alertname: TidepostBacklogOld
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, peer: ship, queue: outbound}
            exp_annotations:
              summary: Deltas at a have waited 1h 1m 0s for ship
              description: >-
                They are in the outbound queue. Run `tidepost status` there for the reason, and
                `tidepost queue shape` for the size. If the peer is held, run `tidepost peer release ship`.
                Once it is back, `tidepost queue drain --peer ship` waits until it has everything.
              runbook_url: docs/runbook.md#a-growing-backlog

  - name: a link is down, unless it is held, not needed or within expect_offline
    interval: 1m
    input_series:
      - {series: 'tidepost_link_down_seconds{instance="a", peer="north"}', values: 0+60x6 0x54}
      - {series: 'tidepost_link_up{instance="a", peer="north"}', values: 0x6 1x54}
      - {series: 'tidepost_link_stalled{instance="a", peer="north"}', values: 0x61}
      - {series: 'tidepost_link_held{instance="a", peer="north"}', values: 0x61}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="north"}', values: 0x61}
      - {series: 'tidepost_link_down_seconds{instance="a", peer="held"}', values: 0+60x61}
      - {series: 'tidepost_link_optional{instance="a", peer="north"}', values: 0x61}
      - {series: 'tidepost_link_down_seconds{instance="a", peer="relayed"}', values: 0+60x61}
      - {series: 'tidepost_link_up{instance="a", peer="relayed"}', values: 0x61}
      - {series: 'tidepost_link_optional{instance="a", peer="relayed"}', values: 1x61}
      - {series: 'tidepost_link_up{instance="a", peer="held"}', values: 0x61}
      - {series: 'tidepost_link_held{instance="a", peer="held"}', values: 1x61}
      - {series: 'tidepost_link_down_seconds{instance="a", peer="ship"}', values: 0+60x61}
      - {series: 'tidepost_link_up{instance="a", peer="ship"}', values: 0x61}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="ship"}', values: 3600x61}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="TidepostLinkDown", instance="a", peer="north"}', value: 1}
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="TidepostLinkDown", instance="a", peer="ship"}', value: 1}

  - name: a link is stalled, unless it is held or within expect_offline
    interval: 1m
    input_series:
      - {series: 'tidepost_link_down_seconds{instance="a", peer="north"}', values: 0+60x6 0x54}
      - {series: 'tidepost_link_up{instance="a", peer="north"}', values: 1x61}
      - {series: 'tidepost_link_stalled{instance="a", peer="north"}', values: 1x6 0x54}
      - {series: 'tidepost_link_held{instance="a", peer="north"}', values: 0x61}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="north"}', values: 0x61}
      - {series: 'tidepost_link_down_seconds{instance="a", peer="held"}', values: 0+60x61}
      - {series: 'tidepost_link_stalled{instance="a", peer="held"}', values: 1x61}
      - {series: 'tidepost_link_held{instance="a", peer="held"}', values: 1x61}
      - {series: 'tidepost_link_down_seconds{instance="a", peer="ship"}', values: 0+60x61}
      - {series: 'tidepost_link_stalled{instance="a", peer="ship"}', values: 1x61}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="ship"}', values: 3600x61}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples: &stalled
          - {labels: '{alertname="TidepostLinkStalled", instance="a", peer="north"}', value: 1}
      - {expr: *firing, eval_time: 6m, exp_samples: *stalled}
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="TidepostLinkStalled", instance="a", peer="ship"}', value: 1}

  # For five minutes, a fifth of the acks take 5 to 10 s; at "fast" a twentieth do, and "quiet" has only one.
  - name: acks are slow, unless they are few, the peer is held, or they are within expect_offline
    interval: 1m
    input_series:
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="north", le="5"}', values: &most 0+80x20}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="north", le="10"}', values: &all 0+100x5 580+80x14}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="north", le="+Inf"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_count{peer="north"}', values: *all}
      - {series: 'tidepost_link_held{peer="north"}', values: 0x20}
      - {series: 'tidepost_expect_offline_seconds{peer="north"}', values: 0x20}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="fast", le="5"}', values: 0+95x5 555+80x14}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="fast", le="10"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="fast", le="+Inf"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_count{peer="fast"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="quiet", le="5"}', values: 0x20}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="quiet", le="10"}', values: &one 0 1x19}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="quiet", le="+Inf"}', values: *one}
      - {series: 'tidepost_ack_latency_seconds_count{peer="quiet"}', values: *one}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="held", le="5"}', values: *most}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="held", le="10"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="held", le="+Inf"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_count{peer="held"}', values: *all}
      - {series: 'tidepost_link_held{peer="held"}', values: 1x20}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="ship", le="5"}', values: *most}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="ship", le="10"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_bucket{peer="ship", le="+Inf"}', values: *all}
      - {series: 'tidepost_ack_latency_seconds_count{peer="ship"}', values: *all}
      - {series: 'tidepost_expect_offline_seconds{peer="ship"}', values: 3600x4 6x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="TidepostAcksSlow", peer="north"}', value: 1}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TidepostAcksSlow", peer="north"}', value: 1}
          - {labels: '{alertname="TidepostAcksSlow", peer="ship"}', value: 1}
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: the quota counts three queues of each peer, also of one that is away within expect_offline
    interval: 1m
    input_series:
      - {series: 'tidepost_outbound_limit_bytes{instance="a"}', values: 1000x70}
      - {series: 'tidepost_queue_bytes{instance="a", peer="north", queue="outbound"}', values: 700x5 701x5 0x58}
      - {series: 'tidepost_queue_bytes{instance="a", peer="north", queue="unsettled"}', values: 50x70}
      - {series: 'tidepost_queue_bytes{instance="a", peer="north", queue="dead"}', values: 50x70}
      - {series: 'tidepost_queue_bytes{instance="a", peer="north", queue="follower"}', values: 5000x70}
      - {series: 'tidepost_link_down_seconds{instance="a", peer="north"}', values: 0x70}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="north"}', values: 0x70}
      - {series: 'tidepost_queue_bytes{instance="a", peer="ship", queue="outbound"}', values: 0x19 900x49}
      - {series: 'tidepost_link_down_seconds{instance="a", peer="ship"}', values: 0+60x70}
      - {series: 'tidepost_expect_offline_seconds{instance="a", peer="ship"}', values: 3600x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="TidepostQuotaNearlyUsed", instance="a", peer="north"}', value: 1}
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="TidepostQuotaNearlyUsed", instance="a", peer="ship"}', value: 1}

  - name: a failover raises nothing, and neither does a standby
    interval: 1m
    input_series:
      - {series: 'tidepost_state{instance="b", state="standby"}', values: 1x20 0x20}
      - {series: 'tidepost_state{instance="b", state="starting"}', values: 0x20 1 0x19}
      - {series: 'tidepost_cluster_coordinator{instance="b"}', values: 0x20 1x20}
      - {series: 'tidepost_cluster_hears_coordinator{instance="b"}', values: 1x19 0 1x20}
      - {series: 'tidepost_cluster_in_sync{instance="b"}', values: 3x20 2x4 3x15}
      - {series: 'tidepost_cluster_waits_for{instance="b"}', values: _x21 1 0x19}
      - {series: 'tidepost_cluster_member_in_sync{instance="b", member="a"}', values: _x21 0x4 1x15}
      - {series: 'tidepost_cluster_role_log_up{instance="b"}', values: 1x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: a role log that is down, and then a member that writes wait for
    interval: 1m
    input_series:
      - {series: 'tidepost_cluster_role_log_up{instance="a"}', values: 1 0x6 1x2}
      - {series: 'tidepost_cluster_waits_for{instance="a"}', values: 0x4 1x2 0x2}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TidepostClusterRoleLogDown", instance="a"}', value: 1}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="TidepostClusterRoleLogDown", instance="a"}', value: 1}
          - {labels: '{alertname="TidepostClusterWritesWait", instance="a"}', value: 1}
      - {expr: *firing, eval_time: 8m, exp_samples: []}

  - name: a member that is cut off, which leaves one copy
    interval: 1m
    input_series:
      - {series: 'tidepost_cluster_coordinator{instance="a"}', values: 1x20}
      - {series: 'tidepost_cluster_in_sync{instance="a"}', values: 1x20}
      - {series: 'tidepost_cluster_member_in_sync{instance="a", member="a"}', values: 1x20}
      - {series: 'tidepost_cluster_member_in_sync{instance="a", member="b"}', values: 0x20}
      - {series: 'tidepost_cluster_coordinator{instance="b"}', values: 0x20}
      - {series: 'tidepost_cluster_in_sync{instance="b"}', values: 1x20}
      - {series: 'tidepost_cluster_hears_coordinator{instance="b"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="TidepostClusterNoCoordinator", instance="b"}', value: 1}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TidepostClusterNoCoordinator", instance="b"}', value: 1}
          - {labels: '{alertname="TidepostClusterOneCopy", instance="a"}', value: 1}
          - {labels: '{alertname="TidepostClusterMemberOutOfSync", instance="a", member="b"}', value: 1}
