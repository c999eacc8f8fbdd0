"""What the runtime asks of a tracer. The OpenTelemetry one is in observability/spans.py."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from covey.protocol import Envelope, Failure
from covey.runtime.core.job import Job


class Tracer(Protocol):
    def begin(self, request: Envelope) -> None:
        """Open a request's span, and write its context into the request."""

    def end(self, request: Envelope, outcome: asyncio.Future[Any]) -> None:
        """Close a request's span with its outcome."""

    def serve(self, job: Job) -> Callable[[Failure | None], None]:
        """Make an attempt's span the current one. Returns what ends it."""

    def current(self) -> str:
        """The current span's context, for work that is stored and runs later."""

    def adopt(self, traceparent: str) -> None:
        """Continue a trace for the rest of the current task."""

    def flush(self) -> None:
        """Export the spans that have ended."""
