"""The measurements. Everything is on loopback, and ends by itself."""

import asyncio
import contextlib
import os
import secrets
import statistics
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from time import monotonic

from covey.bench.gateway.clients import HttpTarget, StreamReader, requests_per_second
from covey.bench.harness import (
    Row,
    figure,
    interleave,
    percentile,
    ratio,
    resident_mb,
    scratch_fleet,
)
from covey.gateway.server import TOKEN_VARIABLE
from covey.protocol import encode
from covey.runtime import Fleet, RoleConfig
from covey.runtime.core.open_files import allow_open_files
from covey.workflows import RunHandle, Runs

_SERVED = "covey.bench.gateway.served"
_CONNECTIONS, _SPARE_FILES = 128, 1024
_TOKENS, _TOKEN_EVERY = 50, 0.01
# Seconds between the tokens of each of the many streams.
_CROWD_TOKEN_EVERY = 2.0


@dataclass
class _Setup:
    fleet: Fleet
    gateway: HttpTarget
    plain: HttpTarget
    pid: int

    @property
    def megabytes(self) -> float:
        return resident_mb(self.pid)

    async def speak(self, tokens: int, pause: float) -> RunHandle:
        return await Runs(self.fleet).start("speaker", {"tokens": tokens, "pause": pause})

    def follow(self, reader: StreamReader, run: RunHandle) -> None:
        path = f"/v1/threads/{run.thread_id}/runs/{run.run_id}/events"
        reader.write(self.gateway.request("GET", path))


async def measure(*, rounds: int, seconds: float, streams: int) -> list[Row]:
    allow_open_files(streams + _SPARE_FILES)
    async with _set_up(streams) as setup:
        return [
            *await _calls(setup, rounds, seconds),
            *await _tokens(setup, rounds, "alone"),
            *await _streams(setup, rounds, streams),
        ]


@contextlib.asynccontextmanager
async def _set_up(streams: int) -> AsyncIterator[_Setup]:
    slots = {"mirror": 256, "speaker": streams + 1}  # Each stream's run holds a slot throughout.
    roles = {r: RoleConfig(run=f"{_SERVED}:{r}", concurrency=n) for r, n in slots.items()}
    token = secrets.token_hex(16)
    async with scratch_fleet(roles, metrics=False) as fleet:
        environment = {"COVEY_URL": fleet.url, "COVEY_FLEET": fleet.name, TOKEN_VARIABLE: token}
        pipe = asyncio.subprocess.PIPE
        host = await asyncio.create_subprocess_exec(
            sys.executable, "-m", _SERVED, stdin=pipe, stdout=pipe, env=os.environ | environment
        )
        assert host.stdin and host.stdout
        try:
            gateway, plain = (await host.stdout.readline()).decode().split()
            yield _Setup(fleet, HttpTarget(gateway, token), HttpTarget(plain, token), host.pid)
        finally:
            host.stdin.close()
            await host.wait()


async def _calls(setup: _Setup, rounds: int, seconds: float) -> list[Row]:
    gateway, call = setup.gateway, "/v1/call/mirror/echo"
    requests = {
        "a 200-byte call": (gateway, gateway.request("POST", call, encode("x" * 200))),
        "the gateway's empty endpoint": (gateway, gateway.request("GET", "/healthz")),
        "an empty Starlette application on uvicorn": (setup.plain, setup.plain.request("GET", "/")),
        "a 100 kB call": (gateway, gateway.request("POST", call, encode(["x" * 97] * 1000))),
    }
    contenders = {
        name: partial(requests_per_second, site, request, _CONNECTIONS, seconds)
        for name, (site, request) in requests.items()
    }
    rates = await interleave(contenders, rounds)
    small, *empties, _ = rates
    return [figure(name, statistics.median(rate), "a second") for name, rate in rates.items()] + [
        figure(f"{small} / {empty}", 100 * ratio(rates[small], rates[empty]), "%")
        for empty in empties
    ]


async def _tokens(setup: _Setup, rounds: int, company: str) -> list[Row]:
    """From a node's write, through the synced store, to a reader. The first may have waited."""

    async def directly() -> list[float]:
        run = await setup.speak(_TOKENS, _TOKEN_EVERY)
        events = Runs(setup.fleet).events(run.thread_id, run.run_id, kinds=["custom"])
        return [monotonic() - float(event.data["text"]) async for event in events][1:]

    async def over_http() -> list[float]:
        async with setup.gateway.connected([reader := StreamReader()]):
            setup.follow(reader, await setup.speak(_TOKENS, _TOKEN_EVERY))
            await reader.finished()
        return reader.delays[1:]

    found = await interleave({"direct": directly, "http": over_http}, rounds, warm_up=False)
    direct, http = ([1000 * delay for run in runs for delay in run] for runs in found.values())
    return [
        figure(f"a token's median delay over HTTP, {company}", percentile(http, 0.5), "ms"),
        *(
            figure(f"  added to its {name}", percentile(http, at) - percentile(direct, at), "ms")
            for name, at in (("median", 0.5), ("99th percentile", 0.99))
        ),
    ]


async def _streams(setup: _Setup, rounds: int, count: int) -> list[Row]:
    """Each stream follows a run of its own, and all stay open while single tokens are timed."""
    readers, before = [StreamReader() for _ in range(count)], setup.megabytes
    async with contextlib.AsyncExitStack() as connections:
        for reader in readers:
            await connections.enter_async_context(setup.gateway.connected([reader]))
            setup.follow(reader, await setup.speak(1000, _CROWD_TOKEN_EVERY))

        async def until_each_has(tokens: int) -> float:
            while any(len(r.delays) < tokens and not r.done.done() for r in readers):
                await asyncio.sleep(0.1)
            return setup.megabytes

        opened = await until_each_has(1)
        latency = await _tokens(setup, rounds, f"beside {count:,} streams")
        later = await until_each_has(rounds)
        for broken in filter(lambda reader: reader.done.done(), readers):
            await broken.finished()
        tokens = sum(len(reader.delays) for reader in readers)
    return [
        *latency,
        figure("the gateway's memory, before the streams", before, "MB"),
        figure(f"  with {count:,} open", opened, "MB"),
        figure(f"  after their {tokens:,} tokens", later, "MB"),
    ]
