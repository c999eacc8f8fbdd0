"""How soon after `covey up` every agent has answered once, and the memory that they then hold."""

import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import anyio
import psutil
from msgspec import Struct

from covey.bench.calls.contenders import ECHO
from covey.bench.calls.peers import TEXT, PeerWork
from covey.protocol import ConfigError
from covey.runtime import connect
from covey.runtime.client.home import Home
from covey.runtime.launcher.children import ProcessGroup

AgentKind = Literal["plain", "model"]

_COVEY = [sys.executable, "-P", "-c", "from covey.cli.main import main; main()"]
_BARE = {"plain": "import nats", "model": "import pydantic_ai.models.openai"}


class ColdStart(Struct):
    kind: AgentKind
    agents: int
    seconds: float
    bare_seconds: float  # One start of Python that imports the main library, and nothing more.
    cpu_seconds: float
    mb_each: float  # The proportional memory of the launcher and all that it keeps, per agent.


async def cold_start(kind: AgentKind, agents: int, rounds: int) -> ColdStart:
    """The medians of several rounds, in which bare starts and the fleet's take turns."""
    rows = [(await _bare_start(kind), *await _start(kind, agents)) for _ in range(rounds)]
    bare, seconds, cpu, memory = map(statistics.median, zip(*rows, strict=True))
    return ColdStart(kind, agents, seconds, bare, cpu, memory / agents / 1e6)


async def _bare_start(kind: AgentKind) -> float:
    began = perf_counter()
    if (await anyio.run_process([sys.executable, "-c", _BARE[kind]], check=False)).returncode:
        raise ConfigError("Model agents need the `llm` extra. Install it, or give --models 0.")
    return perf_counter() - began


async def _start(kind: AgentKind, agents: int) -> tuple[float, float, int]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(ProcessGroup()) as group,
        _instant_model() as url,
    ):
        role = f'run = "{ECHO}"'
        if kind == "model":
            options = f'options = {{ model = "instant", base_url = "{url}" }}'
            role = f'run = "covey.agents:model_role"\n{options}'
        method, payload = ("ask", "Hello") if kind == "model" else ("echo", PeerWork(TEXT))
        file = Path(folder, "fleet.toml")
        file.write_text(f"metrics = false\n[agents.echo]\n{role}\nreplicas = {agents}\n")
        began, child = perf_counter(), group.spawn([*_COVEY, "up", str(file)], lambda line: None)
        while not (address := Home.running(Path(folder))):
            if not child.running:
                raise ConfigError(f"`covey up` failed:\n{await child.output_tail()}")
            await asyncio.sleep(0.02)
        async with connect(address.access) as fleet:
            await fleet.until(lambda view: len(view.routes.members) == agents)
            await asyncio.gather(*(fleet.call(m.id, method, payload) for m in fleet.members()))
            took = perf_counter() - began
        cpu, memory = _cost_of_family(psutil.Process(child.pid))
        await child.stop(within=60)
    return took, cpu, memory


def _cost_of_family(launcher: psutil.Process) -> tuple[float, int]:
    cpu, memory = 0.0, 0
    for process in (launcher, *launcher.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu += sum(process.cpu_times()[:4])
            memory += proportional_memory(process)
    return cpu, memory


def proportional_memory(process: psutil.Process) -> int:
    """Its own pages, and its share of those that it shares (PSS). Only Linux counts the latter."""
    memory = process.memory_full_info()
    return int(getattr(memory, "pss", memory.uss))


class _InstantCompletions(BaseHTTPRequestHandler):
    """OpenAI's chat interface, with one short streamed answer to everything."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"index": 0, "delta": {"role": "assistant", "content": "Hi"}}
        chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "instant"}
        event = json.dumps(chunk | {"choices": [choice | {"finish_reason": "stop"}]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {event}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _RoomyServer(ThreadingHTTPServer):
    request_queue_size = 1024  # Every agent connects at once.


@contextlib.contextmanager
def _instant_model() -> Iterator[str]:
    with _RoomyServer(("127.0.0.1", 0), _InstantCompletions) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
