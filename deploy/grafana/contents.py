"""What each dashboard shows, row by row. Edit this file, then run `make dashboards`."""

import json

from parts import (
    FLEET,
    HANDLERS,
    chart,
    figure,
    graph,
    increase,
    level,
    mean,
    quantile,
    rate,
    series,
    share,
)


def tasks_in(state: str) -> str:
    return level("queue_tasks", "role, method", f'state="{state}"')


def members(state: str) -> str:
    return f"sum({level('members', 'role', f'state={json.dumps(state)}')})"


QUEUE, EDGE = "role, method", "source, target"
HANDLED = rate("handler_duration_seconds_count", QUEUE)
CPU = rate("process_cpu_seconds_total", "member")
LAG = level("event_loop_lag_seconds", "member")
RELAYING = f"{rate('relayed_envelopes_total', 'member')} > 0"
STORED = level("storage_used_bytes", "store", scope=FLEET)
ROOM = level("storage_limit_bytes", "store", scope=FLEET)
# A role that autoscaling has put to sleep, or is waking, is neither down nor short of workers.
DOWN = f"clamp_min(sum(1 - {level('member_up', 'member')}) - {members('starting')}, 0)"
UNSERVED = (
    f"count({level('queue_age_seconds', QUEUE)} > 120 and {level('queue_workers', QUEUE)} == 0 "
    f"unless on (role) {level('queue_paused', 'role')} == 1)"
)
HTTP = "gateway_request_duration_seconds"
SERVER_ERRORS = rate(f"{HTTP}_count", "route", 'status=~"5.."', FLEET)
LEAD = "Errors, latency and saturation"

# Each panel is its title, unit, query and description, then perhaps a threshold and an alert.
# Votes and HTTP are mostly counted by clients, which have no role, so those show the whole fleet.
DASHBOARDS = {
    ("fleet", "Fleet health"): {
        LEAD: [
            chart(
                "Error rate",
                "percentunit",
                f"{rate('handler_errors_total', QUEUE)} / {HANDLED}",
                "The share of calls and tasks that raised or ran out of time.",
                0.05,
                "ErrorRateHigh",
            ),
            chart(
                "Handler time, p99",
                "s",
                quantile(0.99, "handler_duration_seconds", QUEUE, HANDLERS),
                "Of handlers that have ended, to within 25%.",
                alert="HandlerSlow",
            ),
            chart(
                "Slots in use",
                "percentunit",
                f"{level('work_slots_used', 'member')} / {level('work_slots', 'member')}",
                "Of `concurrency`. At 100%, new work waits.",
                0.9,
            ),
        ],
        "Members": [
            figure("Members ready", "short", members("ready"), "A role that is asleep has none."),
            figure(
                "Members down", "short", DOWN, "Dead or silent, and not starting.", 1, "AgentDead"
            ),
            figure(
                "Oldest running work",
                "s",
                f"max({series('work_running_age_seconds')})",
                "The handler that has run longest.",
                300,
                "WorkStuck",
            ),
            figure(
                "Launchers without a bus",
                "short",
                f"sum(1 - {series('bus_up', scope=FLEET)})",
                "JetStream does not answer them.",
                1,
                "BusUnreachable",
            ),
            chart(
                "Members by state",
                "short",
                f"{level('members', 'role, state')} > 0",
                "As the fleet's view lists them.",
            ),
            chart(
                "Heartbeat age",
                "s",
                level("heartbeat_age_seconds", "member"),
                "It climbs while a member is frozen.",
                alert="AgentDead",
            ),
            chart(
                "Suspicions",
                "short",
                increase("suspicions_total", "member"),
                "Times that a watcher found a member silent.",
            ),
            chart(
                "Deaths",
                "short",
                increase("deaths_total", "member"),
                "Unexpected exits, and members declared dead.",
                1,
                "CrashLoop",
            ),
            chart(
                "Reassigned work",
                "short",
                increase("reassignments_total", "member"),
                "Calls and tasks moved off a lost member.",
            ),
            chart(
                "Recovery time, mean",
                "s",
                mean("recovery_duration_seconds", "role"),
                "From a death until the member was ready again.",
            ),
        ],
        "Work": [
            chart("Work done", "reqps", HANDLED, "Handlers that ended, well or not."),
            chart(
                "Work running", "short", level("work_running", "member"), "With or without a slot."
            ),
            chart(
                "Work waiting for a slot",
                "short",
                level("work_queued", "member"),
                "Requests that a replica holds.",
            ),
            chart(
                "Age of running work",
                "s",
                level("work_running_age_seconds", "member"),
                "Each member's oldest handler.",
                300,
                "WorkStuck",
            ),
            chart(
                "Demand on autoscaled roles, in slots",
                "short",
                level("autoscale_demand", "role"),
                "What the role's work could use now.",
            ),
            chart(
                "Replicas aimed for",
                "short",
                f"sum by (role) ({series('autoscale_replicas')})",
                "At zero, the role is asleep until work comes.",
            ),
        ],
        "Processes": [
            chart(
                "Event-loop lag",
                "s",
                LAG,
                "Blocking code in an `async def`, or too little CPU.",
                60,
                "WorkStuck",
            ),
            chart(
                "CPU, of one core", "percentunit", CPU, "Python code can use one core at most.", 0.9
            ),
            chart("Memory", "bytes", level("process_resident_memory_bytes", "member"), "Resident."),
            chart(
                "Code versions",
                "short",
                level("code_version", "role, version"),
                "A role has two during a rolling restart.",
            ),
        ],
    },
    ("traffic", "Topology traffic"): {
        LEAD: [
            chart(
                "Refused envelopes",
                "mps",
                rate("refused_envelopes_total", "reason"),
                "Dropped on arrival.",
            ),
            chart(
                "Event-loop lag of relays",
                "s",
                f"{LAG} and {RELAYING}",
                "It delays all that they pass on.",
                0.25,
                "HubSaturated",
            ),
            chart(
                "CPU of relays",
                "percentunit",
                f"{CPU} and {RELAYING}",
                "Of one core.",
                0.9,
                "HubSaturated",
            ),
        ],
        "Edges": [
            graph("Envelopes a second on each edge", "Heartbeats and tasks do not use edges."),
            chart(
                "Envelopes by type",
                "mps",
                rate("envelopes_total", "type"),
                "Counted once for each edge crossed.",
            ),
            chart(
                "Bytes by type",
                "Bps",
                rate("envelope_bytes_total", "type"),
                "Counted once for each edge crossed.",
            ),
            chart("Relay load", "mps", RELAYING, "Envelopes passed on for others."),
            chart(
                "Busiest edges, by envelopes",
                "mps",
                f"topk(15, {rate('envelopes_total', EDGE)})",
                "The top 15.",
            ),
            chart(
                "Busiest edges, by bytes",
                "Bps",
                f"topk(15, {rate('envelope_bytes_total', EDGE)})",
                "The top 15.",
            ),
        ],
    },
    ("tasks", "Tasks"): {
        LEAD: [
            figure(
                "Dead letters held",
                "short",
                f"sum({tasks_in('failed')})",
                "Tasks that used up their attempts.",
                1,
                "DeadLetters",
            ),
            figure(
                "Longest wait",
                "s",
                f"max({series('queue_age_seconds')})",
                "Of any queued task or run.",
                600,
                "BacklogOld",
            ),
            figure(
                "Queues with no worker",
                "short",
                UNSERVED,
                "Work has waited two minutes for a replica, and is not paused.",
                1,
                "QueueHasNoWorker",
            ),
            figure(
                "Queued",
                "short",
                f"sum({tasks_in('queued')})",
                "Tasks and runs that could start now.",
            ),
            chart(
                "New dead letters",
                "short",
                increase("dead_letters_total", QUEUE),
                "Tasks that failed for good.",
                1,
                "DeadLetters",
            ),
            chart(
                "Age of the first in line",
                "s",
                level("queue_age_seconds", QUEUE),
                "How long it has been ready to start.",
                600,
                "BacklogOld",
            ),
            chart(
                "Queue depth",
                "short",
                tasks_in("queued"),
                "Work that a tenant's cap holds back counts too.",
                alert="BacklogGrowing",
            ),
        ],
        "Queues": [
            chart(
                "Workers",
                "short",
                level("queue_workers", QUEUE),
                "Ready replicas that have the method.",
            ),
            chart("Running", "short", tasks_in("running"), "Leased to a replica."),
            chart("Delayed or backing off", "short", tasks_in("delayed"), "Not due yet."),
            chart("Paused", "bool_yes_no", level("queue_paused", "role"), "By `covey pause`."),
            chart("Retries", "ops", rate("task_retries_total", QUEUE), "Attempts after the first."),
        ],
        "Tenants": [
            chart(
                "Tenants with work",
                "short",
                level("queue_tenants", QUEUE),
                "They take turns in the queue.",
            ),
            chart(
                "Tenants held back",
                "ops",
                rate("tenant_throttles_total", QUEUE),
                "By `tenant_concurrency` or `tenant_rate`.",
            ),
        ],
        "Storage": [
            chart(
                "Storage used, of its limit",
                "percentunit",
                f"{STORED} / {ROOM}",
                "At 100%, new work of that kind is refused.",
                0.8,
                "StorageNearlyFull",
            ),
            chart("Stored", "bytes", STORED, "By kind of data."),
            chart(
                "Storage limits",
                "bytes",
                ROOM,
                "Each kind's budget, or less if the server is short of room.",
            ),
        ],
    },
    ("actors", "Actors, timers and schedules"): {
        LEAD: [
            chart(
                "Missed ticks",
                "short",
                increase("schedule_ticks_total", "schedule", 'outcome="missed"', FLEET),
                "They passed while no launcher could start them.",
                1,
                "ScheduleMissed",
            ),
            chart(
                "Lateness of timers, p90",
                "s",
                quantile(0.9, "timer_lateness_seconds", "role"),
                "Of actors' timers that have fired.",
                60,
                "TimersLate",
            ),
            chart(
                "Overdue timers",
                "s",
                level("timer_overdue_seconds", "role"),
                "The earliest timer, sleep or delayed task that no replica has picked up.",
                60,
                "TimersLate",
            ),
        ],
        "Actors": [
            chart(
                "Actors in memory",
                "short",
                level("actors_loaded", "member"),
                "Idle ones hold no slot.",
            ),
            chart("Actor turns", "ops", rate("actor_turns_total", "role"), "Those that committed."),
            chart(
                "Actor loads",
                "ops",
                rate("actor_loads_total", "role"),
                "Reads of an actor into memory.",
            ),
            chart(
                "Actor sends",
                "ops",
                rate("actor_sends_total", "role"),
                "Tasks delivered from outboxes.",
            ),
            chart(
                "Actor conflicts",
                "short",
                increase("actor_conflicts_total", "role"),
                "Commits that were fenced out or left in doubt.",
            ),
        ],
        "Schedules": [
            chart(
                "Ticks of schedules",
                "short",
                increase("schedule_ticks_total", "schedule, outcome", scope=FLEET),
                "A tick is skipped while the last one's task is unfinished.",
            ),
            chart(
                "Lateness of ticks, mean",
                "s",
                mean("schedule_lateness_seconds", "schedule", FLEET),
                "From a tick until its task was stored.",
                300,
                "ScheduleMissed",
            ),
        ],
    },
    ("consensus", "Consensus"): {
        LEAD: [
            chart(
                "Votes with no quorum",
                "percentunit",
                share("decisions_total", "fleet", 'outcome="no_quorum"', FLEET),
                "Too little of the invited weight answered.",
                0.1,
                "QuorumFailing",
            ),
            chart(
                "Rounds in a decision, mean",
                "short",
                mean("decision_rounds", "fleet", FLEET),
                "Each round asks the voters again.",
            ),
            chart(
                "Absent voters",
                "ops",
                rate("voter_absences_total", "voter", scope=FLEET),
                "Votes with no usable ballot from it.",
                alert="QuorumFailing",
            ),
        ],
        "Decisions": [
            chart(
                "Decisions by outcome",
                "ops",
                rate("decisions_total", "outcome", scope=FLEET),
                "Whoever called for the vote.",
            ),
            chart(
                "Credibility, as a share of the panel",
                "percentunit",
                f"avg by (voter, topic) ({series('voter_credibility', scope=FLEET)})",
                "It moves as true answers are confirmed.",
            ).span(16),
        ],
    },
    ("workflows", "Workflows"): {
        LEAD: [
            chart(
                "Runs that failed",
                "percentunit",
                share("workflow_runs_total", "role", 'status="failed"'),
                "Of those that ended.",
                0.1,
                "RunsFailing",
            ),
            chart(
                "Node time, p95",
                "s",
                quantile(0.95, "workflow_node_seconds", "node"),
                "Retries included.",
            ),
            chart(
                "Time without progress",
                "s",
                level("run_stall_seconds", "role"),
                "The running run that has stored no step for longest.",
                600,
                "RunStuck",
            ),
        ],
        "Runs": [
            chart(
                "Runs by how they ended",
                "ops",
                rate("workflow_runs_total", "role, status"),
                "A run also ends when it pauses.",
            ),
            chart("Steps", "ops", rate("workflow_steps_total", "role"), "Checkpoints stored."),
            chart(
                "Runs adopted from a lost driver",
                "short",
                increase("workflow_adoptions_total", "role"),
                "They go on from their last checkpoint.",
            ),
        ],
        "Waits": [
            chart(
                "Runs that wait",
                "short",
                level("queue_tasks", "role", 'state="waiting"'),
                "For a time or a signal. They hold no slot.",
            ),
            chart(
                "Waits begun",
                "ops",
                rate("workflow_waits_total", "kind"),
                "Sleeps, waits for signals, and long back-offs.",
            ),
            chart(
                "Signals",
                "ops",
                rate("workflow_signals_total", "fleet", scope=FLEET),
                "Sent to any role.",
            ),
            chart(
                "Deadlines reached",
                "short",
                increase("workflow_deadlines_total", "role"),
                "Waits and pauses whose time ran out.",
            ),
        ],
    },
    ("models", "Models"): {
        LEAD: [
            chart(
                "Model error rate",
                "percentunit",
                share("model_requests_total", "model", 'outcome=~"failed|rate_limited"'),
                "Even if a retry or a fallback made it good.",
                0.25,
                "ModelFailing",
            ),
            chart(
                "Model time, p95",
                "s",
                quantile(0.95, "model_request_duration_seconds", "model"),
                "Of one request, to its last token.",
            ),
            chart(
                "Requests held by limits, mean",
                "short",
                rate("model_limit_wait_seconds_total", "model"),
                "How many wait for `limits`, or for a provider's pause.",
            ),
        ],
        "Requests": [
            chart(
                "Model requests",
                "reqps",
                rate("model_requests_total", "model, outcome"),
                "Each retry is a request.",
            ),
            chart(
                "Model errors",
                "ops",
                rate("model_errors_total", "model, error"),
                "By the type of error.",
                alert="ModelFailing",
            ),
            chart(
                "Fallbacks",
                "ops",
                rate("model_fallbacks_total", "model"),
                "Times that this model was given up for the next.",
                alert="ModelFailing",
            ),
        ],
        "Cost": [
            chart(
                "Cost an hour",
                "currencyUSD",
                f"3600 * {rate('model_cost_dollars_total', 'role, model')}",
                "An estimate, of models whose price is known.",
            ).span(12),
            chart(
                "Tokens a second",
                "short",
                rate("model_tokens_total", "model, direction"),
                "As providers report them.",
            ).span(12),
        ],
        "Tools": [
            chart(
                "Tool calls",
                "ops",
                rate("tool_calls_total", "tool, outcome"),
                "Those that models made.",
            ),
            chart(
                "Hand-offs",
                "ops",
                rate("handoffs_total", "role, worker"),
                "Work that supervisors gave out.",
            ),
        ],
    },
    ("memory", "Graph memory"): {
        LEAD: [
            chart(
                "Facts rejected",
                "short",
                increase("memory_rejected_facts_total", "role"),
                "By `remember`.",
            ),
            chart(
                "Memory time, p95",
                "s",
                quantile(
                    0.95, "handler_duration_seconds", QUEUE, 'method=~"recall|remember|search"'
                ),
                "Of reading and writing.",
            ),
            chart(
                "Entities and edges held",
                "short",
                level("memory_items", "member, kind"),
                "Each replica holds them all, past ones too.",
            ),
        ],
        "Use": [
            chart(
                "Edges changed",
                "ops",
                rate("memory_edges_total", "role, change"),
                "Added, ended and purged.",
            ),
            chart(
                "Searches",
                "ops",
                rate("memory_searches_total", "role, outcome"),
                "`cut_short` ones reached the work limit.",
            ),
        ],
    },
    ("gateway", "Gateway"): {
        LEAD: [
            chart(
                "Server errors",
                "reqps",
                f"{SERVER_ERRORS} or 0 * {rate(f'{HTTP}_count', 'route', scope=FLEET)}",
                "Responses with a status of 500 or more.",
            ),
            chart(
                "Time to respond, p95",
                "s",
                quantile(0.95, HTTP, "route", scope=FLEET),
                "Until the response began.",
            ),
            chart(
                "Open connections",
                "short",
                level("gateway_connections", "fleet", scope=FLEET),
                "On all gateways.",
            ),
        ],
        "Traffic": [
            chart(
                "HTTP requests",
                "reqps",
                rate(f"{HTTP}_count", "route, status", scope=FLEET),
                "On all gateways.",
            ),
            chart(
                "Connections cut off",
                "short",
                increase("gateway_cut_off_total", "limit", scope=FLEET),
                "For passing a limit.",
            ),
            chart(
                "Open event streams",
                "short",
                level("gateway_streams", "fleet", scope=FLEET),
                "On all gateways.",
            ),
        ],
    },
}
