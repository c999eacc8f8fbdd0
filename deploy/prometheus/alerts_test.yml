# promtool test rules alerts_test.yml. Values are a minute apart.
rule_files: [alerts.yml]
tests:
  - name: a member stays down, and one that restarts at once is no alarm
    interval: 1m
    external_labels: {docs: "https://git.example/docs"}
    input_series:
      - series: 'covey_member_up{fleet="f", role="a", member="a-0"}'
        values: 1 1 0x10
      - series: 'covey_member_up{fleet="f", role="a", member="a-1"}'
        values: 1 1 1 1 0 1x10
    alert_rule_test:
      - {alertname: CoveyAgentDead, eval_time: 2m, exp_alerts: []}
      - alertname: CoveyAgentDead
        eval_time: 4m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, member: a-0, severity: critical}
            exp_annotations:
              summary: a-0 of f is dead or does not answer.
              runbook_url: https://git.example/docs/runbooks.md#coveyagentdead

  - name: three deaths are a loop, and one is not
    interval: 1m
    input_series:
      - series: 'covey_deaths_total{fleet="f", role="a", member="a-0"}'
        values: 0x10 1 2 3 4
      - series: 'covey_deaths_total{fleet="f", role="a", member="a-1"}'
        values: 0x10 1 1 1 1
    alert_rule_test:
      - {alertname: CoveyCrashLoop, eval_time: 11m, exp_alerts: []}
      - alertname: CoveyCrashLoop
        eval_time: 14m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, member: a-0, severity: critical}
            exp_annotations:
              summary: a-0 of f keeps dying.
              runbook_url: docs/runbooks.md#coveycrashloop

  - name: a tenth fails, beside a method of which a hundredth does
    interval: 1m
    input_series:
      - series: 'covey_handler_errors_total{fleet="f", role="a", method="m"}'
        values: 0+10x20
      - series: 'covey_handler_duration_seconds_count{fleet="f", role="a", method="m"}'
        values: 0+100x20
      - series: 'covey_handler_errors_total{fleet="f", role="a", method="n"}'
        values: 0+1x20
      - series: 'covey_handler_duration_seconds_count{fleet="f", role="a", method="n"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: CoveyErrorRateHigh, eval_time: 4m, exp_alerts: []}
      - alertname: CoveyErrorRateHigh
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, method: m, severity: warning}
            exp_annotations:
              summary: Over 5% of a.m fails in f.
              runbook_url: docs/runbooks.md#coveyerrorratehigh

  - name: one handler grows old while another member turns work over
    interval: 1m
    input_series:
      - series: 'covey_work_running_age_seconds{fleet="f", role="a", member="a-0"}'
        values: 0+60x20
      - series: 'covey_work_running_age_seconds{fleet="f", role="a", member="a-1"}'
        values: 30x20
    alert_rule_test:
      - {alertname: CoveyWorkStuck, eval_time: 5m, exp_alerts: []}
      - alertname: CoveyWorkStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, member: a-0, severity: warning}
            exp_annotations:
              summary: Work on a-0 of f is not finishing.
              runbook_url: docs/runbooks.md#coveyworkstuck

  - name: an event loop is never given back
    interval: 1m
    input_series:
      - series: 'covey_event_loop_lag_seconds{fleet="f", role="a", member="a-0"}'
        values: 0+60x20
    alert_rule_test:
      - {alertname: CoveyWorkStuck, eval_time: 2m, exp_alerts: []}
      - alertname: CoveyWorkStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, member: a-0, severity: warning}
            exp_annotations:
              summary: Work on a-0 of f is not finishing.
              runbook_url: docs/runbooks.md#coveyworkstuck

  - name: a relay uses its whole core, as does a member that relays nothing
    interval: 1m
    input_series:
      - series: 'covey_process_cpu_seconds_total{fleet="f", role="a", member="a-0"}'
        values: 0+59x20
      - series: 'covey_relayed_envelopes_total{fleet="f", role="a", member="a-0"}'
        values: 0+9000x20
      - series: 'covey_process_cpu_seconds_total{fleet="f", role="a", member="a-1"}'
        values: 0+59x20
      - series: 'covey_relayed_envelopes_total{fleet="f", role="a", member="a-1"}'
        values: 0x20
    alert_rule_test:
      - {alertname: CoveyHubSaturated, eval_time: 4m, exp_alerts: []}
      - alertname: CoveyHubSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, member: a-0, severity: warning}
            exp_annotations:
              summary: a-0 of f relays for others and cannot keep up.
              runbook_url: docs/runbooks.md#coveyhubsaturated

  - name: a relay lags with CPU to spare
    interval: 1m
    input_series:
      - series: 'covey_event_loop_lag_seconds{fleet="f", role="a", member="a-0"}'
        values: 0.5x20
      - series: 'covey_relayed_envelopes_total{fleet="f", role="a", member="a-0"}'
        values: 0+90x20
    alert_rule_test:
      - {alertname: CoveyHubSaturated, eval_time: 4m, exp_alerts: []}
      - alertname: CoveyHubSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, member: a-0, severity: warning}
            exp_annotations:
              summary: a-0 of f relays for others and cannot keep up.
              runbook_url: docs/runbooks.md#coveyhubsaturated

  - name: two launchers report tasks with no worker, and an empty queue needs none
    interval: 1m
    input_series:
      - series: 'covey_queue_tasks{fleet="f", role="a", method="m", state="queued", instance="x"}'
        values: 5x10
      - series: 'covey_queue_tasks{fleet="f", role="a", method="m", state="queued", instance="y"}'
        values: 5x10
      - series: 'covey_queue_workers{fleet="f", role="a", method="m"}'
        values: 1 1 0x10
      - series: 'covey_queue_tasks{fleet="f", role="a", method="n", state="queued"}'
        values: 0x10
      - series: 'covey_queue_workers{fleet="f", role="a", method="n"}'
        values: 0x10
    alert_rule_test:
      - {alertname: CoveyQueueHasNoWorker, eval_time: 3m, exp_alerts: []}
      - alertname: CoveyQueueHasNoWorker
        eval_time: 5m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, method: m, severity: critical}
            exp_annotations:
              summary: Tasks for a.m in f have no worker.
              runbook_url: docs/runbooks.md#coveyqueuehasnoworker

  - name: one old backlog grows, one shrinks, and one is served in time
    interval: 1m
    input_series:
      - series: 'covey_queue_tasks{fleet="f", role="a", method="m", state="queued"}'
        values: 0+100x20
      - series: 'covey_queue_age_seconds{fleet="f", role="a", method="m"}'
        values: 0+60x20
      - series: 'covey_queue_tasks{fleet="f", role="a", method="n", state="queued"}'
        values: 9000-100x20
      - series: 'covey_queue_age_seconds{fleet="f", role="a", method="n"}'
        values: 0+60x20
      - series: 'covey_queue_tasks{fleet="f", role="a", method="o", state="queued"}'
        values: 0+100x20
      - series: 'covey_queue_age_seconds{fleet="f", role="a", method="o"}'
        values: 5x20
    alert_rule_test:
      - {alertname: CoveyBacklogGrowing, eval_time: 8m, exp_alerts: []}
      - alertname: CoveyBacklogGrowing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, method: m, severity: warning}
            exp_annotations:
              summary: Tasks for a.m in f come faster than they are done.
              runbook_url: docs/runbooks.md#coveybackloggrowing

  - name: a single dead letter is enough
    interval: 1m
    input_series:
      - series: 'covey_queue_tasks{fleet="f", role="a", method="m", state="failed"}'
        values: 0 0 1 1
    alert_rule_test:
      - {alertname: CoveyDeadLetters, eval_time: 1m, exp_alerts: []}
      - alertname: CoveyDeadLetters
        eval_time: 2m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, method: m, severity: warning}
            exp_annotations:
              summary: Tasks for a.m in f used up their attempts.
              runbook_url: docs/runbooks.md#coveydeadletters

  - name: a third of the votes lose their quorum
    interval: 1m
    input_series:
      - series: 'covey_decisions_total{fleet="f", outcome="decided"}'
        values: 0+10x30
      - series: 'covey_decisions_total{fleet="f", outcome="no_quorum"}'
        values: 0x10 5+5x20
    alert_rule_test:
      - {alertname: CoveyQuorumFailing, eval_time: 10m, exp_alerts: []}
      - alertname: CoveyQuorumFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {fleet: f, severity: critical}
            exp_annotations:
              summary: Over 10% of the votes in f end with no quorum.
              runbook_url: docs/runbooks.md#coveyquorumfailing

  - name: one store nears its limit, and another has none
    interval: 1m
    input_series:
      - series: 'covey_storage_used_bytes{fleet="f", store="tasks"}'
        values: 50+5x10
      - series: 'covey_storage_limit_bytes{fleet="f", store="tasks"}'
        values: 100x10
      - series: 'covey_storage_used_bytes{fleet="f", store="events"}'
        values: 999x10
    alert_rule_test:
      - {alertname: CoveyStorageNearlyFull, eval_time: 7m, exp_alerts: []}
      - alertname: CoveyStorageNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: f, store: tasks, severity: warning}
            exp_annotations:
              summary: The store tasks of f is over 80% full.
              runbook_url: docs/runbooks.md#coveystoragenearlyfull

  - name: one launcher of two is cut off
    interval: 1m
    input_series:
      - series: 'covey_bus_up{fleet="f", instance="x"}'
        values: 1 1 0x10
      - series: 'covey_bus_up{fleet="f", instance="y"}'
        values: 1x12
    alert_rule_test:
      - {alertname: CoveyBusUnreachable, eval_time: 2m, exp_alerts: []}
      - alertname: CoveyBusUnreachable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {fleet: f, instance: x, severity: critical}
            exp_annotations:
              summary: x of f gets no answer from NATS.
              runbook_url: docs/runbooks.md#coveybusunreachable

  - name: one target of two does not answer
    interval: 1m
    input_series:
      - series: 'up{job="covey", instance="x"}'
        values: 1 1 0x10
      - series: 'covey_bus_up{fleet="f", instance="y"}'
        values: 1x12
    alert_rule_test:
      - {alertname: CoveyLauncherDown, eval_time: 3m, exp_alerts: []}
      - alertname: CoveyLauncherDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: covey, instance: x, severity: critical}
            exp_annotations:
              summary: A launcher cannot be scraped, so its fleet's other alerts may be silent.
              runbook_url: docs/runbooks.md#coveylauncherdown

  - name: the last target has gone from service discovery
    interval: 1m
    input_series:
      - series: 'covey_bus_up{fleet="f"}'
        values: 1 1 stale
    alert_rule_test:
      - {alertname: CoveyLauncherDown, eval_time: 3m, exp_alerts: []}
      - alertname: CoveyLauncherDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A launcher cannot be scraped, so its fleet's other alerts may be silent.
              runbook_url: docs/runbooks.md#coveylauncherdown
