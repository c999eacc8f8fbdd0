# Every launcher reports the whole fleet's queues and storage, hence `max` for those.
# Durations are in minutes, or `N * 60` seconds: the proof runs these rules with a shorter minute.
# A runbook's link begins with the external label `docs`: see prometheus.yml.
groups:
  - name: covey
    rules:
      - alert: CoveyAgentDead
        expr: max by (fleet, role, member) (covey_member_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.member }} of {{ $labels.fleet }} is dead or does not answer."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyagentdead'

      - alert: CoveyCrashLoop
        expr: sum by (fleet, role, member) (increase(covey_deaths_total[10m])) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.member }} of {{ $labels.fleet }} keeps dying."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveycrashloop'

      - alert: CoveyErrorRateHigh
        expr: |
          sum by (fleet, role, method) (rate(covey_handler_errors_total[5m]))
          / sum by (fleet, role, method) (rate(covey_handler_duration_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of {{ $labels.role }}.{{ $labels.method }} fails in {{ $labels.fleet }}."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyerrorratehigh'

      # A turn lasts as long as a whole run, or as an actor stays loaded, so it is left out.
      - record: method:handler_seconds:mean
        expr: |
          sum by (fleet, role, method) (rate(covey_handler_duration_seconds_sum{method!~"turn:.*"}[5m]))
          / (sum by (fleet, role, method) (rate(covey_handler_duration_seconds_count[5m])) > 0)

      # What is usual is taken from the quickest tenth of the day, so the alert lasts with the fault.
      - alert: CoveyHandlerSlow
        expr: |
          method:handler_seconds:mean > 1
          and method:handler_seconds:mean > 10 * quantile_over_time(0.1, method:handler_seconds:mean[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.role }}.{{ $labels.method }} in {{ $labels.fleet }} takes over ten times as long as usual."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyhandlerslow'

      - alert: CoveyWorkStuck
        expr: |
          max by (fleet, role, member) (covey_work_running_age_seconds) > 5 * 60
          or max by (fleet, role, member) (covey_event_loop_lag_seconds) > 1 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Work on {{ $labels.member }} of {{ $labels.fleet }} is not finishing."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyworkstuck'

      - alert: CoveyRunsFailing
        expr: |
          sum by (fleet, role) (rate(covey_workflow_runs_total{status="failed"}[10m]))
          / sum by (fleet, role) (rate(covey_workflow_runs_total[10m])) > 0.1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 10% of the runs of {{ $labels.role }} in {{ $labels.fleet }} fail."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyrunsfailing'

      - alert: CoveyRunStuck
        expr: max by (fleet, role, member) (covey_run_stall_seconds) > 10 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A run on {{ $labels.member }} of {{ $labels.fleet }} makes no progress."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyrunstuck'

      # A provider that has asked for a pause gets no requests, and shows only in the fallbacks.
      - alert: CoveyModelFailing
        expr: |
          sum by (fleet, model) (rate(covey_model_requests_total{outcome=~"failed|rate_limited"}[5m]))
          / sum by (fleet, model) (rate(covey_model_requests_total[5m])) > 0.25
          or sum by (fleet, model) (rate(covey_model_fallbacks_total[5m]))
          / sum by (fleet, model) (rate(covey_model_requests_total[5m])) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 25% of the requests to {{ $labels.model }} from {{ $labels.fleet }} fail."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveymodelfailing'

      - alert: CoveyHubSaturated
        expr: |
          (
            max by (fleet, role, member) (rate(covey_process_cpu_seconds_total[2m])) > 0.9
            or max by (fleet, role, member) (covey_event_loop_lag_seconds) > 0.25
          )
          and max by (fleet, role, member) (rate(covey_relayed_envelopes_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} of {{ $labels.fleet }} relays for others and cannot keep up."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyhubsaturated'

      # A role that is asleep wakes for its work well within this time, unless it is paused.
      - alert: CoveyQueueHasNoWorker
        expr: |
          max by (fleet, role, method) (covey_queue_tasks{state="queued"}) > 0
          and max by (fleet, role, method) (covey_queue_workers) == 0
          unless on (fleet, role) covey_queue_paused == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Tasks for {{ $labels.role }}.{{ $labels.method }} in {{ $labels.fleet }} have no worker."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyqueuehasnoworker'

      - alert: CoveyBacklogGrowing
        expr: |
          max by (fleet, role, method) (deriv(covey_queue_tasks{state="queued"}[10m])) > 0
          and max by (fleet, role, method) (covey_queue_age_seconds) > 5 * 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tasks for {{ $labels.role }}.{{ $labels.method }} in {{ $labels.fleet }} come faster than they are done."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveybackloggrowing'

      - alert: CoveyBacklogOld
        expr: max by (fleet, role, method) (covey_queue_age_seconds) > 10 * 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tasks for {{ $labels.role }}.{{ $labels.method }} in {{ $labels.fleet }} have waited over 15 minutes."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveybacklogold'

      - alert: CoveyDeadLetters
        expr: max by (fleet, role, method) (covey_queue_tasks{state="failed"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "Tasks for {{ $labels.role }}.{{ $labels.method }} in {{ $labels.fleet }} used up their attempts."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveydeadletters'

      - alert: CoveyTimersLate
        expr: |
          max by (fleet, role) (covey_timer_overdue_seconds) > 1 * 60
          or histogram_quantile(0.9, sum by (fleet, role, le) (rate(covey_timer_lateness_seconds_bucket[5m]))) > 1 * 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Timers of {{ $labels.role }} in {{ $labels.fleet }} are over a minute late."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveytimerslate'

      # A launcher counts what an outage cost before its first scrape, hence each `unless`.
      - alert: CoveyScheduleMissed
        expr: |
          max by (fleet, schedule) (
            increase(covey_schedule_ticks_total{outcome="missed"}[15m]) > 0
            or (covey_schedule_ticks_total{outcome="missed"} > 0 unless covey_schedule_ticks_total offset 15m)
            or rate(covey_schedule_lateness_seconds_sum[15m]) / rate(covey_schedule_lateness_seconds_count[15m]) > 5 * 60
            or (
              covey_schedule_lateness_seconds_sum / covey_schedule_lateness_seconds_count > 5 * 60
              unless covey_schedule_lateness_seconds_count offset 15m
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "The schedule {{ $labels.schedule }} of {{ $labels.fleet }} missed a tick, or started one late."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyschedulemissed'

      - alert: CoveyQuorumFailing
        expr: |
          sum by (fleet) (rate(covey_decisions_total{outcome="no_quorum"}[10m]))
          / sum by (fleet) (rate(covey_decisions_total[10m])) > 0.1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 10% of the votes in {{ $labels.fleet }} end with no quorum."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyquorumfailing'

      - alert: CoveyStorageNearlyFull
        expr: max by (fleet, store) (covey_storage_used_bytes / covey_storage_limit_bytes) > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The store {{ $labels.store }} of {{ $labels.fleet }} is over 80% full."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveystoragenearlyfull'

      - alert: CoveyBusUnreachable
        expr: max by (fleet, instance) (covey_bus_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.fleet }} gets no answer from NATS."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveybusunreachable'

      - alert: CoveyLauncherDown
        expr: up{job="covey"} == 0 or absent(covey_bus_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A launcher cannot be scraped, so its fleet's other alerts may be silent."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveylauncherdown'
