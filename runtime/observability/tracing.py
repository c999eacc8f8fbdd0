"""Turns tracing on where OpenTelemetry is in use. Elsewhere it is not even imported."""

import os
import sys

from covey.protocol.extras import how_to_add
from covey.runtime.core.services import log
from covey.runtime.core.tracing import Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def _is_export_off() -> bool:
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower()
    return "otlp" not in exporters or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"


def tracer_for(fleet: str, me: str) -> Tracer | None:
    """A tracer if the program has set a provider up, or the environment names a collector."""
    export = any(map(os.environ.get, _ENDPOINTS)) and not _is_export_off()
    if not export and "opentelemetry.trace" not in sys.modules:
        return None
    try:
        from covey.runtime.observability import spans

        if export and not spans.has_provider():
            spans.export_to_collector(fleet, me)
    except ImportError:
        # Not an error: platforms set these variables for every process that they run.
        log.warning("%s is set, but nothing is traced. %s", _ENDPOINTS[0], how_to_add("otel"))
        return None
    return spans.OpenTelemetryTracer(me) if spans.has_provider() else None
