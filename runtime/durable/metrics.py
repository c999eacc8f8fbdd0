"""What workers count. Depths and ages come from `fleet.tasks.queues()`."""

from covey.runtime.core.counters import Metric

RETRIES = Metric.counter("task_retries", "Attempts at tasks after their first.", "method")
THROTTLED = Metric.counter("tenant_throttles", "Times that a cap held a tenant back.", "method")
DEAD_LETTERS = Metric.counter("dead_letters", "Tasks that failed for good.", "method")

# Launchers count these.
TICKS = Metric.counter("schedule_ticks", "Ticks, by what became of them.", "schedule", "outcome")
TICK_LATENESS = Metric.histogram(
    "schedule_lateness_seconds",
    "Time from a tick until its task was stored.",
    "schedule",
    buckets=(0.05, 0.1, 0.25, 1, 5, 60, 3600),
)
