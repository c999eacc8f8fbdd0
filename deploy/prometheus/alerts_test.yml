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

  - name: a handler slows from 10 ms to 40 s, beside one that always takes 40 s
    interval: 1m
    input_series:
      - series: 'covey_handler_duration_seconds_count{fleet="f", role="a", method="m"}'
        values: 0+100x90
      - series: 'covey_handler_duration_seconds_sum{fleet="f", role="a", method="m"}'
        values: 0+1x30 4030+4000x59
      - series: 'covey_handler_duration_seconds_count{fleet="f", role="a", method="n"}'
        values: 0+100x90
      - series: 'covey_handler_duration_seconds_sum{fleet="f", role="a", method="n"}'
        values: 0+4000x90
    alert_rule_test:
      - {alertname: CoveyHandlerSlow, eval_time: 33m, exp_alerts: []}
      - alertname: CoveyHandlerSlow
        eval_time: 38m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, method: m, severity: warning}
            exp_annotations:
              summary: a.m in f takes over ten times as long as usual.
              runbook_url: docs/runbooks.md#coveyhandlerslow
      - alertname: CoveyHandlerSlow
        eval_time: 90m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, method: m, severity: warning}
            exp_annotations:
              summary: a.m in f takes over ten times as long as usual.
              runbook_url: docs/runbooks.md#coveyhandlerslow

  - name: every run of one role fails, and a few of another
    interval: 1m
    input_series:
      - series: 'covey_workflow_runs_total{fleet="f", role="a", status="failed"}'
        values: 0x5 1+1x10
      - series: 'covey_workflow_runs_total{fleet="f", role="b", status="failed"}'
        values: 0+1x15
      - series: 'covey_workflow_runs_total{fleet="f", role="b", status="done"}'
        values: 0+50x15
    alert_rule_test:
      - {alertname: CoveyRunsFailing, eval_time: 6m, exp_alerts: []}
      - alertname: CoveyRunsFailing
        eval_time: 9m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, severity: critical}
            exp_annotations:
              summary: Over 10% of the runs of a in f fail.
              runbook_url: docs/runbooks.md#coveyrunsfailing

  - name: one run stalls while another takes slow steps
    interval: 1m
    input_series:
      - series: 'covey_run_stall_seconds{fleet="f", role="a", member="a-0"}'
        values: 0+60x20
      - series: 'covey_run_stall_seconds{fleet="f", role="a", member="a-1"}'
        values: 200x20
    alert_rule_test:
      - {alertname: CoveyRunStuck, eval_time: 10m, exp_alerts: []}
      - alertname: CoveyRunStuck
        eval_time: 13m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, member: a-0, severity: warning}
            exp_annotations:
              summary: A run on a-0 of f makes no progress.
              runbook_url: docs/runbooks.md#coveyrunstuck

  - name: a provider fails, and its fallback answers
    interval: 1m
    input_series:
      - series: 'covey_model_requests_total{fleet="f", model="m", outcome="failed"}'
        values: 0+10x20
      - series: 'covey_model_requests_total{fleet="f", model="n", outcome="answered"}'
        values: 0+10x20
    alert_rule_test:
      - {alertname: CoveyModelFailing, eval_time: 4m, exp_alerts: []}
      - alertname: CoveyModelFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {fleet: f, model: m, severity: warning}
            exp_annotations:
              summary: Over 25% of the requests to m from f fail.
              runbook_url: docs/runbooks.md#coveymodelfailing

  - name: a paused provider is passed over with no request
    interval: 1m
    input_series:
      - series: 'covey_model_requests_total{fleet="f", model="m", outcome="rate_limited"}'
        values: 1x20
      - series: 'covey_model_fallbacks_total{fleet="f", model="m"}'
        values: 0+10x20
    alert_rule_test:
      - {alertname: CoveyModelFailing, eval_time: 4m, exp_alerts: []}
      - alertname: CoveyModelFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {fleet: f, model: m, severity: warning}
            exp_annotations:
              summary: Over 25% of the requests to m from f fail.
              runbook_url: docs/runbooks.md#coveymodelfailing

  - name: an old backlog has stopped growing
    interval: 1m
    input_series:
      - series: 'covey_queue_tasks{fleet="f", role="a", method="m", state="queued"}'
        values: 500x20
      - series: 'covey_queue_age_seconds{fleet="f", role="a", method="m"}'
        values: 0+60x20
    alert_rule_test:
      - {alertname: CoveyBacklogOld, eval_time: 14m, exp_alerts: []}
      - alertname: CoveyBacklogOld
        eval_time: 17m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, method: m, severity: warning}
            exp_annotations:
              summary: Tasks for a.m in f have waited over 15 minutes.
              runbook_url: docs/runbooks.md#coveybacklogold

  - name: a role sleeps while it is paused
    interval: 1m
    input_series:
      - series: 'covey_queue_tasks{fleet="f", role="a", method="m", state="queued"}'
        values: 5x10
      - series: 'covey_queue_workers{fleet="f", role="a", method="m"}'
        values: 0x10
      - series: 'covey_queue_paused{fleet="f", role="a"}'
        values: 1x10
    alert_rule_test:
      - {alertname: CoveyQueueHasNoWorker, eval_time: 9m, exp_alerts: []}

  - name: nobody picks a timer up
    interval: 1m
    input_series:
      - series: 'covey_timer_overdue_seconds{fleet="f", role="a"}'
        values: 0+60x10
      - series: 'covey_timer_overdue_seconds{fleet="f", role="b"}'
        values: 1x10
    alert_rule_test:
      - {alertname: CoveyTimersLate, eval_time: 3m, exp_alerts: []}
      - alertname: CoveyTimersLate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, severity: warning}
            exp_annotations:
              summary: Timers of a in f are over a minute late.
              runbook_url: docs/runbooks.md#coveytimerslate

  - name: timers fire, but late
    interval: 1m
    input_series:
      - series: 'covey_timer_lateness_seconds_bucket{fleet="f", role="a", le="100.0"}'
        values: 0x10
      - series: 'covey_timer_lateness_seconds_bucket{fleet="f", role="a", le="120.0"}'
        values: 0+5x10
      - series: 'covey_timer_lateness_seconds_bucket{fleet="f", role="a", le="+Inf"}'
        values: 0+5x10
    alert_rule_test:
      - {alertname: CoveyTimersLate, eval_time: 2m, exp_alerts: []}
      - alertname: CoveyTimersLate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {fleet: f, role: a, severity: warning}
            exp_annotations:
              summary: Timers of a in f are over a minute late.
              runbook_url: docs/runbooks.md#coveytimerslate

  - name: a running launcher misses a tick
    interval: 1m
    input_series:
      - series: 'covey_schedule_ticks_total{fleet="f", schedule="s", outcome="missed"}'
        values: 0x20 1x30
    alert_rule_test:
      - {alertname: CoveyScheduleMissed, eval_time: 20m, exp_alerts: []}
      - {alertname: CoveyScheduleMissed, eval_time: 40m, exp_alerts: []}
      - alertname: CoveyScheduleMissed
        eval_time: 22m
        exp_alerts:
          - exp_labels: {fleet: f, schedule: s, severity: warning}
            exp_annotations:
              summary: The schedule s of f missed a tick, or started one late.
              runbook_url: docs/runbooks.md#coveyschedulemissed

  - name: a new launcher finds that ticks were missed
    interval: 1m
    input_series:
      - series: 'covey_schedule_ticks_total{fleet="f", schedule="s", outcome="missed"}'
        values: _x20 4x30
    alert_rule_test:
      - {alertname: CoveyScheduleMissed, eval_time: 19m, exp_alerts: []}
      - {alertname: CoveyScheduleMissed, eval_time: 40m, exp_alerts: []}
      - alertname: CoveyScheduleMissed
        eval_time: 22m
        exp_alerts:
          - exp_labels: {fleet: f, schedule: s, severity: warning}
            exp_annotations:
              summary: The schedule s of f missed a tick, or started one late.
              runbook_url: docs/runbooks.md#coveyschedulemissed

  - name: a new launcher starts a nightly tick an hour late
    interval: 1m
    input_series:
      - series: 'covey_schedule_lateness_seconds_sum{fleet="f", schedule="s"}'
        values: _x20 3600x30
      - series: 'covey_schedule_lateness_seconds_count{fleet="f", schedule="s"}'
        values: _x20 1x30
    alert_rule_test:
      - {alertname: CoveyScheduleMissed, eval_time: 19m, exp_alerts: []}
      - {alertname: CoveyScheduleMissed, eval_time: 40m, exp_alerts: []}
      - alertname: CoveyScheduleMissed
        eval_time: 22m
        exp_alerts:
          - exp_labels: {fleet: f, schedule: s, severity: warning}
            exp_annotations:
              summary: The schedule s of f missed a tick, or started one late.
              runbook_url: docs/runbooks.md#coveyschedulemissed
