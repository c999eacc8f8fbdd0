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

      - alert: CoveyWorkStuck
        expr: |
          max by (fleet, role, member) (covey_work_running_age_seconds) > 5 * 60
          or max by (fleet, role, member) (covey_event_loop_lag_seconds) > 1 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Work on {{ $labels.member }} of {{ $labels.fleet }} is not finishing."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveyworkstuck'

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

      - alert: CoveyQueueHasNoWorker
        expr: |
          max by (fleet, role, method) (covey_queue_tasks{state="queued"}) > 0
          and max by (fleet, role, method) (covey_queue_workers) == 0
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

      - alert: CoveyDeadLetters
        expr: max by (fleet, role, method) (covey_queue_tasks{state="failed"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "Tasks for {{ $labels.role }}.{{ $labels.method }} in {{ $labels.fleet }} used up their attempts."
          runbook_url: '{{ or $externalLabels.docs "docs" }}/runbooks.md#coveydeadletters'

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
