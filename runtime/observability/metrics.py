"""The runtime's own metrics. docs/metrics.md lists them, with those of the other folders."""

from covey.runtime.core.counters import Metric

counter, gauge, histogram = Metric.counter, Metric.gauge, Metric.histogram

# Counted by each process.
_EDGE = ("source", "target", "type")
ENVELOPES = counter("envelopes", "Envelopes that crossed an edge.", *_EDGE)
BYTES = counter("envelope_bytes", "Size of the envelopes that crossed an edge.", *_EDGE)
RELAYED = counter("relayed_envelopes", "Envelopes passed on for others.")
REFUSED = counter(
    "refused_envelopes",
    "Envelopes that were dropped on arrival.",
    "reason",
    values=("malformed", "misaddressed", "late", "looped"),
)
DURATION = histogram("handler_duration_seconds", "How long handlers ran.", "method")
ERRORS = counter("handler_errors", "Work that raised, was invalid or ran out of time.", "method")
RUNNING = gauge("work_running", "Handlers that are running.")
QUEUED = gauge("work_queued", "Requests that wait for a slot.")
SLOTS = gauge("work_slots", "How many handlers may run at once.")
SLOTS_USED = gauge("work_slots_used", "Slots that are taken.")
RUNNING_AGE = gauge("work_running_age_seconds", "Age of the longest running handler.")
RUN_STALL = gauge("run_stall_seconds", "The longest that a running run has stored no progress.")
LOOP_LAG = gauge("event_loop_lag_seconds", "The longest recent wait for the event loop.")
CPU = counter("process_cpu_seconds", "CPU time, user and system.")
MEMORY = gauge("process_resident_memory_bytes", "Resident memory.")

# Counted by a launcher, of its members.
_MEMBER = ("role", "member")
UP = gauge("member_up", "Whether a member is in service and answers.", *_MEMBER)
HEARTBEAT_AGE = gauge("heartbeat_age_seconds", "Time since the last heartbeat.", *_MEMBER)
SUSPICIONS = counter("suspicions", "Times that a watcher found a member silent.", *_MEMBER)
DEATHS = counter("deaths", "Times that a member exited unasked, or was declared dead.", *_MEMBER)
REASSIGNMENTS = counter("reassignments", "Work moved off a member that was lost.", *_MEMBER)
RECOVERY = histogram(
    "recovery_duration_seconds",
    "Time from a member's death until it was ready again.",
    *_MEMBER,
    buckets=(0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
)

WANTED_REPLICAS = gauge("autoscale_replicas", "Replicas that this launcher aims for.", "role")

# Of the whole fleet. Every launcher reports the same, so take the `max` and not the `sum`.
MEMBERS = gauge("members", "Members, by state.", "role", "state")
CODE_VERSION = gauge("code_version", "1 for each version that a role runs.", "role", "version")
TIMER_OVERDUE = gauge("timer_overdue_seconds", "How overdue the earliest stored timer is.", "role")
DEMAND = gauge("autoscale_demand", "Slots that a role's work could use now.", "role")
_QUEUE = ("role", "method")
QUEUE_TASKS = gauge("queue_tasks", "Open tasks and dead letters, by state.", *_QUEUE, "state")
QUEUE_AGE = gauge("queue_age_seconds", "How long the first queued task has waited.", *_QUEUE)
QUEUE_WORKERS = gauge("queue_workers", "Ready replicas that have the method.", *_QUEUE)
QUEUE_TENANTS = gauge("queue_tenants", "Tenants that have work in the queue.", *_QUEUE)
QUEUE_PAUSED = gauge("queue_paused", "Whether a role's tasks are paused.", "role")
BUS_UP = gauge("bus_up", "Whether this launcher reaches NATS, and JetStream answers.")
STORED = gauge("storage_used_bytes", "Size of a store, or of the whole account.", "store")
STORAGE_LIMIT = gauge("storage_limit_bytes", "The size at which writes are refused.", "store")
