import asyncio
import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.semconv.attributes.rpc_attributes import RPC_METHOD, RPC_SYSTEM_NAME

from covey.protocol import ConfigError, RemoteError
from covey.runtime import FleetConfig, RoleConfig
from covey.runtime.observability import spans as tracing
from covey.runtime.observability.logs import print_line
from covey.runtime.observability.tracing import tracer_for
from tests.support import eventually

READER = "tests.runtime.observability.agents:reader"


@pytest.fixture
def collector():
    """An OTLP endpoint on loopback: gives its URL and the spans that it has received."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


CLIENT = """
import sys
from opentelemetry import trace
from covey.protocol import RemoteError
from covey.runtime import connect

with connect() as fleet, trace.get_tracer("app").start_as_current_span("request"):
    work = {"journal": sys.argv[1], "until": sys.argv[2]}
    fleet.call("reader-0", "pass_on", ["worker", "work", work])
    fleet.gather("reader", "read", "en")
    fleet.submit("worker", "echo").result()
    try:
        fleet.call("reader", "fail")
    except RemoteError:
        pass
"""


async def test_one_trace_spans_a_call_across_processes_and_retries(
    start_fleet, collector, journal, tmp_path, monkeypatch
):
    url, spans = collector
    config = FleetConfig(agents={role: RoleConfig(run=READER) for role in ("reader", "worker")})
    async with start_fleet(name=(name := f"traced-{os.getpid()}")) as watcher:
        # Only child processes may trace: a provider set in this one would outlive the test.
        monkeypatch.setattr(tracing, "export_to_collector", lambda fleet, me: None)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        async with start_fleet(config, name=name):
            environment = {**os.environ, "COVEY_URL": watcher.url, "COVEY_FLEET": name}
            arguments = ["-c", CLIENT, journal.path, tmp_path / "go"]
            client = await asyncio.create_subprocess_exec(
                sys.executable, *arguments, env=environment
            )
            (first,) = await journal.wait("start")
            os.kill(first["pid"], signal.SIGKILL)
            await journal.wait("start", 2)
            (tmp_path / "go").touch()
            assert await client.wait() == 0

    assert not tracing.has_provider()
    assert len({span.trace_id for span in spans}) == 1
    names = {span.span_id: span.name for span in spans}
    assert sorted((names.get(span.parent_span_id, ""), span.name) for span in spans) == [
        ("", "request"),
        ("*/read", "reader/read"),
        ("reader-0/pass_on", "reader/pass_on"),
        ("reader/fail", "reader/fail"),
        ("reader/pass_on", "worker/work"),
        ("request", "*/read"),
        ("request", "reader-0/pass_on"),
        ("request", "reader/fail"),
        ("request", "worker/echo"),
        ("worker/work", "worker/work"),
    ]
    served, called = (
        {span.name: attributes(span) for span in spans if span.kind == kind}
        for kind in (Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CLIENT)
    )
    for name, found in (*served.items(), *called.items()):
        assert (found[RPC_SYSTEM_NAME], found[RPC_METHOD]) == ("covey", name)
    work = served["worker/work"]
    assert work["covey.attempt"] == called["worker/work"]["covey.attempt"] == 2
    assert (work["covey.member"], work["covey.correlation_id"]) == ("worker-0", first["key"])
    assert served["reader/fail"]["error.type"] == "ValueError"
    assert called["reader/fail"]["error.type"] == "RemoteError"


@pytest.mark.parametrize("variable", ["PROTOCOL", "TRACES_PROTOCOL"])
def test_another_export_protocol_is_refused_unless_export_is_off(collector, monkeypatch, variable):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector[0])
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{variable}", "grpc")
    with pytest.raises(ConfigError, match=f"OTLP_{variable} is 'grpc'.*http/protobuf"):
        tracer_for("fleet", "me")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    assert tracer_for("fleet", "me") is None


async def test_a_log_line_names_its_agent_and_its_request(launched):
    lines = []
    async with launched(say=lambda source, line: lines.append(line)) as (_, fleet):
        id = await fleet.call("reader", "read", "en")
        await eventually(lambda: "plain output" in lines)
    fields = f"language=en agent=reader-0 method=read correlation_id={id} attempt=1"
    assert lines[0] == f"INFO reader: read a page [{fields}]"


async def test_as_json_every_line_of_a_launchers_output_is_an_object(launched, monkeypatch, capsys):
    monkeypatch.setenv("COVEY_LOG_FORMAT", "JSON")
    async with launched(say=print_line) as (_, fleet):
        id = await fleet.call("reader", "read", "en\nde")
        with pytest.raises(RemoteError):
            await fleet.call("reader", "fail")
    logged, printed, failed = map(json.loads, capsys.readouterr().err.splitlines())
    assert logged.pop("time")
    assert logged == {
        "level": "INFO",
        "logger": "reader",
        "message": "read a page",
        "agent": "reader-0",
        "method": "read",
        "correlation_id": id,
        "attempt": 1,
        "language": "en\nde",
    }
    assert (printed["agent"], printed["message"]) == ("reader-0", "plain output")
    assert (failed["method"], failed["level"]) == ("fail", "WARNING")
    assert "ValueError: no such page" in failed["message"]


async def test_a_misspelt_log_setting_is_refused_before_anything_starts(launched, monkeypatch):
    monkeypatch.setenv("COVEY_LOG_LEVEL", "warn")
    with pytest.raises(ConfigError, match=r"COVEY_LOG_LEVEL is 'warn'\. Did you mean 'warning'"):
        async with launched():
            pass
