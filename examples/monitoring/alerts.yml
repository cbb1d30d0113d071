# Prometheus rules for one fleet. Every Flower and reconciler serves the same numbers, hence the `max`.
groups:
  - name: chordal
    rules:
      - alert: ChordalDown
        expr: max(chordal_ledger_up) == 0 or absent(chordal_ledger_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The ledger cannot be read, or nothing is serving its metrics.

      - alert: ChordalEffectConflict
        expr: max(chordal_effects_conflicting) > 0
        labels: {severity: critical}
        annotations:
          summary: An effect may have happened twice. See `chordal effects`.

      - alert: ChordalEffectHeld
        expr: max(chordal_effects_held) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} effects wait for a person. See `chordal effects`."

      - alert: ChordalBacklogOld
        expr: max by (queue) (chordal_queue_backlog_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work on queue {{ $labels.queue }} has waited {{ $value | humanizeDuration }}."

      - alert: ChordalQueueUnserved
        expr: max by (queue) (chordal_queue_backlog) > 0 and max by (queue) (chordal_queue_workers) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} has work and no worker."

      - alert: ChordalTimersLate
        expr: max(chordal_timer_lag_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Timers are overdue, so no worker or reconciler is sweeping.

      - alert: ChordalRunsFailing
        expr: max by (outcome) (increase(chordal_runs_total{outcome=~"failed|compensated"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Runs have ended as {{ $labels.outcome }}. See `chordal runs`."

      - alert: ChordalItemsFailing
        expr: max(increase(chordal_failed_items_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Runs have ended with failed items. See `chordal runs --failed-items`.

      - alert: ChordalWorkersLost
        expr: max(increase(chordal_losses_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying or freezing in the middle of steps.

      # A fleet with no store seals nothing, so leave this one out there.
      - alert: ChordalSealingLate
        expr: max(chordal_sealing_lag_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Ended runs are not reaching the store, and are filling Redis.

      - alert: ChordalDeliveryFailing
        expr: max by (kind) (increase(chordal_dropped_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Chordal gave up on sending some {{ $labels.kind }} messages."

      - alert: ChordalWaitingForReplica
        expr: max(chordal_replication_stalled) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No work goes on, because too few of Redis's replicas are up. See `chordal doctor`.

      - alert: ChordalRedundancyLost
        expr: >-
          max(chordal_replicas_known - chordal_replicas_live) > 0
          or max(chordal_sentinels_known - chordal_sentinels_live) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica or a Sentinel is down, so the loss of another host may stop the fleet.

      - alert: ChordalRedisFilling
        expr: max(chordal_redis_memory_bytes / chordal_redis_memory_limit_bytes) > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Redis is {{ $value | humanizePercentage }} full, and will soon refuse new runs."

      - alert: ChordalScheduleLate
        expr: max by (schedule) (chordal_schedule_lag_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: "Schedule {{ $labels.schedule }} is overdue. See `chordal schedule list`."
