"""What model agents, supervisors and graph memory count."""

from covey.runtime import Metric

TOKENS = Metric.counter("model_tokens", "Tokens, as providers report them.", "model", "direction")
COST = Metric.counter("model_cost_dollars", "What priced requests cost, in US dollars.", "model")
ERRORS = Metric.counter("model_errors", "Failed requests, hidden ones too.", "model", "error")
FALLBACKS = Metric.counter("model_fallbacks", "Times a model was given up for the next.", "model")
REQUESTS = Metric.counter("model_requests", "Requests sent to models.", "model", "outcome")
REQUEST_TIME = Metric.histogram("model_request_duration_seconds", "Time in a request.", "model")
LIMIT_WAIT = Metric.counter("model_limit_wait_seconds", "Time held by provider limits.", "model")
TOOL_CALLS = Metric.counter("tool_calls", "Tool calls that models made.", "tool", "outcome")
HANDOFFS = Metric.counter("handoffs", "Work that supervisors gave out.", "worker")

MEMORY_SIZE = Metric.gauge("memory_items", "Entities and edges held, past ones too.", "kind")
MEMORY_EDGES = Metric.counter(
    "memory_edges",
    "Edges that this replica changed.",
    "change",
    values=("added", "ended", "purged"),
)
MEMORY_SEARCHES = Metric.counter(
    "memory_searches",
    "Searches and recalls.",
    "outcome",
    values=("found", "empty", "cut_short", "refused"),
)
MEMORY_REJECTED = Metric.counter("memory_rejected_facts", "Facts that `remember` refused.")
