"""What a gateway counts."""

from covey.runtime import Metric

REQUESTS = Metric.histogram(
    "gateway_request_duration_seconds",
    "HTTP requests, and the time until their response began.",
    "route",
    "status",
)
STREAMS = Metric.gauge("gateway_streams", "Event streams that are open.", summed=True)
CONNECTIONS = Metric.gauge("gateway_connections", "HTTP connections that are open.", summed=True)
CUT_OFF = Metric.counter(
    "gateway_cut_off",
    "Connections ended for passing a limit.",
    "limit",
    values=("connections", "head", "malformed", "patience"),
)
