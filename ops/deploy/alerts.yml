# docs/operations.md says what to do about each.
groups:
  - name: tenure
    rules:
      - alert: TenureLeak
        expr: increase(tenure_verdicts_total{verdict=~"exposed|crossed|blank"}[1h]) > 0
        labels: { severity: page }
        annotations: { summary: "A response was judged {{ $labels.verdict }}." }

      - alert: TenureCanaryMismatch
        expr: increase(tenure_canary_results_total{result="mismatched"}[1h]) > 0
        labels: { severity: page }
        annotations: { summary: "A canary's answer has changed." }

      - alert: TenureRecheckDiffered
        expr: increase(tenure_rechecks_total{result="differed"}[1h]) > 0
        labels: { severity: page }
        annotations: { summary: "A response differed when it was computed again." }

      - alert: TenureDisabled
        expr: tenure_disabled == 1
        labels: { severity: page }
        annotations: { summary: "The kill switch is thrown." }

      - alert: TenureDown
        expr: up{job="tenure"} == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "The server cannot be scraped." }

      - alert: TenureNotReady
        expr: tenure_ready == 0 unless tenure_disabled == 1
        for: 2m
        labels: { severity: page }
        annotations: { summary: "The server cannot take requests." }

      - alert: TenureLogStalled
        expr: tenure_log_lag_seconds > 5
        for: 1m
        labels: { severity: page }
        annotations: { summary: "The audit log cannot be written, and output is held." }

      - alert: TenurePoolBelowWindow
        expr: tenure_pool_tokens < on (job, instance, model) group_left tenure_window_tokens
        labels: { severity: page }
        annotations: { summary: "The pool of {{ $labels.worker }} is smaller than the window." }

      - alert: TenureLogForked
        expr: tenure_log_forked == 1
        labels: { severity: page }
        annotations: { summary: "A witness has proved that the audit log was forked or rolled back." }

      - alert: TenureWitnessFailing
        expr: tenure_witness_failing == 1
        for: 2m
        labels: { severity: ticket }
        annotations: { summary: "The witness {{ $labels.witness }} is slow, down or lying, or refuses the log." }

      - alert: TenureTreeFailing
        expr: tenure_log_tree_failing == 1
        for: 2m
        labels: { severity: ticket }
        annotations: { summary: "The log's Merkle tree cannot grow, so responses get no proof." }

      - alert: TenureGuardTripped
        expr: increase(tenure_guard_trips_total[1h]) > 0
        labels: { severity: ticket }
        annotations: { summary: "Guard {{ $labels.guard }} stopped a request." }

      - alert: TenureUnknownVerdicts
        expr: increase(tenure_verdicts_total{verdict="unknown"}[1h]) > 0
        labels: { severity: ticket }
        annotations: { summary: "Some responses cannot be judged." }

      - alert: TenureReplayBehind
        expr: tenure_replay_lag_seconds > 60
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "Verdicts are more than a minute behind." }

      - alert: TenureCanaryUnanswered
        expr: increase(tenure_canary_results_total{result="unanswered"}[1h]) > 0
        labels: { severity: ticket }
        annotations: { summary: "A canary got no answer." }

      - alert: TenureRechecksSkipped
        expr: increase(tenure_rechecks_total{result="skipped"}[1h]) > ignoring (result) increase(tenure_rechecks_total{result="matched"}[1h])
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "Most of the responses that are chosen for a recheck do not get one." }

      - alert: TenurePagesQuarantined
        expr: tenure_pages{state="quarantined"} > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Pages of {{ $labels.worker }} stay in quarantine." }

      - alert: TenureLogDiskFilling
        expr: tenure_log_days_until_full < 14
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "The audit log's disk will be full within 14 days." }

      - alert: TenureOverloaded
        expr: sum by (job, instance) (rate(tenure_refusals_total{code="overloaded"}[5m])) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "The queue is full." }

      - alert: TenureSlowFirstToken
        expr: histogram_quantile(0.95, sum by (job, instance, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "One request in 20 waits over 5 s for its first token." }
