"""What workers count. Depths and ages come from `fleet.tasks.queues()`."""

from covey.runtime.core.counters import Metric

RETRIES = Metric.counter("task_retries", "Attempts at tasks after their first.", "method")
THROTTLED = Metric.counter("tenant_throttles", "Times that a cap held a tenant back.", "method")
DEAD_LETTERS = Metric.counter("dead_letters", "Tasks that failed for good.", "method")
