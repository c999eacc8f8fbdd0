"""One span for each request, and under it one for each attempt, in whichever process it runs."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from covey.protocol import ConfigError, Envelope, Failure
from covey.runtime.core.job import Job

_W3C = TraceContextTextMapPropagator()
_PROTOCOL = "http/protobuf"
_FLUSH_WITHIN_MS = 2000


def has_provider() -> bool:
    unset = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), unset)


def export_to_collector(fleet: str, me: str) -> None:
    """Over OTLP/HTTP. The exporter and the sampler read the usual OTEL_ variables."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    _check_protocol()
    defaults = Resource.create({"service.name": fleet, "service.instance.id": me})
    resource = defaults.merge(OTELResourceDetector().detect())  # The environment's names win.
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def _check_protocol() -> None:
    """A collector that expects another protocol would drop every span, and say nothing."""
    for variable in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if (protocol := os.environ.get(variable, "").strip()).lower() == _PROTOCOL:
            return
        if protocol:
            raise ConfigError(
                f"{variable} is {protocol!r:.40}, but covey exports traces only as {_PROTOCOL}. "
                f"Set it to that and name the collector's HTTP port (usually 4318), set "
                "OTEL_TRACES_EXPORTER=none, or set up your own tracer provider before connecting."
            )


class OpenTelemetryTracer:
    def __init__(self, me: str) -> None:
        self._me, self._tracer = me, trace.get_tracer("covey")
        self._open: dict[str, Span] = {}

    def begin(self, request: Envelope) -> None:
        """Open a request's span, and write its context into the request."""
        name = f"{request.receiver}/{request.method}"
        span = self._open[request.correlation_id] = self._start(name, SpanKind.CLIENT, request)
        request.trace = _traceparent(span)

    def end(self, request: Envelope, outcome: asyncio.Future[Any]) -> None:
        """End a request's span on the loop's next iteration, when its outcome has been set."""

        def close() -> None:
            span.set_attribute("covey.attempt", request.attempt)
            answered = outcome.done() and not outcome.cancelled()
            error = outcome.exception() if answered else None
            span.set_attribute("covey.cancelled", not answered)
            _end(span, Failure.of(error) if error else None)

        span = self._open.pop(request.correlation_id)
        outcome.get_loop().call_soon(close)

    def serve(self, job: Job) -> Callable[[Failure | None], None]:
        """Make an attempt's span the current one. Returns what ends it."""
        name = f"{self._me.rpartition('-')[0]}/{job.handler.name}"  # A member is ROLE-NUMBER.
        span = self._start(name, SpanKind.SERVER, job.request, _read(job.request.trace))
        token = context.attach(trace.set_span_in_context(span))

        def end(failure: Failure | None) -> None:
            context.detach(token)
            span.set_attribute("covey.cancelled", bool(job.cancelled_at))
            _end(span, failure)

        return end

    def current(self) -> str:
        """The current span's context, for work that is stored and runs later."""
        return _traceparent(trace.get_current_span())

    def adopt(self, traceparent: str) -> None:
        """Continue a trace for the rest of the current task."""
        context.attach(_read(traceparent))

    def flush(self) -> None:
        if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
            flush(_FLUSH_WITHIN_MS)

    def _start(
        self, name: str, kind: SpanKind, request: Envelope, parent: Context | None = None
    ) -> Span:
        attributes: dict[str, str | int] = {
            "rpc.system.name": "covey",
            "rpc.method": name,
            "covey.member": self._me,
            "covey.correlation_id": request.correlation_id,
            "covey.attempt": request.attempt,
        }
        return self._tracer.start_span(name, parent, kind, attributes)


def _read(traceparent: str) -> Context:
    return _W3C.extract({"traceparent": traceparent})


def _traceparent(span: Span) -> str:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def _end(span: Span, failure: Failure | None) -> None:
    if failure:
        span.set_attribute("error.type", failure.type)
        span.set_attribute("rpc.status_code", failure.type)
        span.set_status(StatusCode.ERROR, failure.message)
    span.end()
