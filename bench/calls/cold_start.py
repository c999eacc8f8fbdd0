"""How soon after `covey up` every agent has answered once, and the memory that they then hold."""

import asyncio
import contextlib
import json
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from time import perf_counter
from typing import Any, Literal

import anyio

from covey.bench.calls.contenders import ECHO
from covey.bench.calls.peers import TEXT, PeerWork
from covey.bench.harness import (
    Row,
    cpu_seconds,
    family,
    proportional_mb,
    ratio,
    scratch_folder,
    spawn_covey,
)
from covey.protocol import ConfigError
from covey.runtime import connect
from covey.runtime.client.home import Home
from covey.runtime.launcher.children import ProcessGroup

AgentKind = Literal["plain", "model"]

_BARE = {"plain": "import nats", "model": "import pydantic_ai.models.openai"}


async def cold_start(kind: AgentKind, agents: int, rounds: int) -> Row:
    """The medians of rounds in which the fleet's start takes turns with a bare one of Python.

    Memory is the proportional memory of the launcher and all that it keeps, for each agent.
    """
    rows = [(await _bare_start(kind), *await _start(kind, agents)) for _ in range(rounds)]
    bare, seconds, cpu, memory = zip(*rows, strict=True)
    return {
        "kind": kind,
        "agents": agents,
        "seconds": median(seconds),
        "bare_seconds": median(bare),
        "times_bare": ratio(seconds, bare),
        "cpu_seconds": median(cpu),
        "mb_each": median(memory) / agents,
    }


async def _bare_start(kind: AgentKind) -> float:
    began = perf_counter()
    if (await anyio.run_process([sys.executable, "-c", _BARE[kind]], check=False)).returncode:
        raise ConfigError("Model agents need the `llm` extra. Install it, or give --models 0.")
    return perf_counter() - began


async def _start(kind: AgentKind, agents: int) -> tuple[float, float, float]:
    with (
        scratch_folder() as folder,
        contextlib.closing(ProcessGroup()) as group,
        _instant_model() as url,
    ):
        role = f'run = "{ECHO}"'
        if kind == "model":
            options = f'options = {{ model = "instant", base_url = "{url}" }}'
            role = f'run = "covey.agents:model_role"\n{options}'
        method, payload = ("ask", "Hello") if kind == "model" else ("echo", PeerWork(TEXT))
        file = folder / "fleet.toml"
        file.write_text(f"metrics = false\n[agents.echo]\n{role}\nreplicas = {agents}\n")
        began, child = perf_counter(), spawn_covey(group, "up", str(file))
        while not (address := Home.running(folder)):
            if not child.running:
                raise ConfigError(f"`covey up` failed:\n{await child.output_tail()}")
            await asyncio.sleep(0.02)
        async with connect(address.access) as fleet:
            await fleet.until(lambda view: len(view.routes.members) == agents)
            await asyncio.gather(*(fleet.call(m.id, method, payload) for m in fleet.members()))
            took = perf_counter() - began
        cpu, memory = cpu_seconds(family(child.pid)), proportional_mb(family(child.pid))
        await child.stop(within=60)
    return took, cpu, memory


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
