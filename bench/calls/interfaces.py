"""Each way of using a fleet, beside the same thing written by hand on nats-py."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import perf_counter
from typing import Any

import nats
import numpy

from covey.bench.calls.contenders import echo_fleet, start_peer
from covey.bench.calls.peers import TEXT
from covey.bench.calls.peers.by_hand import ByHand, Model, Words
from covey.bench.harness import Operation, Row, Sampler, compare, rate, scratch_server
from covey.runtime import Access, Fleet, connect
from covey.runtime.core.bridge import LoopThread
from covey.runtime.launcher.children import ProcessGroup

Cases = dict[str, tuple[Sampler, Sampler]]

_MEMBERS, _ITEMS = 8, 5000
_SMALL = Words(TEXT)


async def measure(*, rounds: int, seconds: float, only: str = "") -> list[Row]:
    rows: list[Row] = []
    for members, cases in ((1, _pair_cases), (_MEMBERS, _group_cases)):
        async with scratch_server() as server, _both(server.access, members) as (fleet, hand):
            for name, (ours, theirs) in cases(fleet, hand, seconds).items():
                if only in name:
                    rates = await compare({"covey": ours, "by_hand": theirs}, rounds)
                    rows.append({"per_second": name, **rates})
    return rows


@contextlib.asynccontextmanager
async def _both(access: Access, members: int) -> AsyncIterator[tuple[Fleet, ByHand]]:
    url, run = access.secret_url, "covey.bench.calls.agents:every_interface"
    with contextlib.closing(ProcessGroup()) as group:
        await asyncio.gather(*(start_peer(group, "by_hand:serve", url) for _ in range(members)))
        async with echo_fleet(access, members, run=run) as fleet, await nats.connect(url) as bare:
            yield fleet, ByHand(bare)


def _rates(
    seconds: float,
    in_flight: int,
    ours: Operation,
    theirs: Operation,
    items: int = 1,
) -> tuple[Sampler, Sampler]:
    async def sample(operation: Operation) -> float:
        return items * await rate(operation, in_flight, seconds)

    return partial(sample, ours), partial(sample, theirs)


def _pair_cases(fleet: Fleet, hand: ByHand, seconds: float) -> Cases:
    both, call = partial(_rates, seconds), partial(fleet.call, "echo", returns=Words)
    medium, large, model = Words("word " * 20_000), Words("word " * 1_000_000), Model(text=TEXT)
    texts, data = [_SMALL] * _ITEMS, random.Random(0).randbytes(5_000_000)
    binary = {
        "bytes": partial(call, "binary", data, returns=bytes),
        "array": partial(call, "array", numpy.frombuffer(data, "f4"), returns=Any),
    }
    return {
        "100 KB calls, 8 in flight": both(
            8, partial(call, "echo", medium), partial(hand.call, "hand.echo", medium)
        ),
        "5 MB calls, one at a time": both(
            1, partial(call, "echo", large), partial(hand.large, large)
        ),
        **{
            f"5 MB {name}, against raw bytes": both(1, ours, partial(hand.raw, data))
            for name, ours in binary.items()
        },
        "stream, chunks": both(
            1,
            lambda: _drain(fleet.stream("echo", "stream", _ITEMS, returns=Words)),
            lambda: _drain(hand.stream(_ITEMS)),
            _ITEMS,
        ),
        "map, items": both(
            1,
            lambda: _drain(fleet.map("echo", "echo", texts, returns=Words)),
            partial(hand.map, texts, 256),
            _ITEMS,
        ),
        "plain def calls, 64 in flight": both(
            64, partial(call, "threaded", _SMALL), partial(hand.call, "hand.threaded", _SMALL)
        ),
        "pydantic calls, 256 in flight": both(
            256, partial(call, "model", model, returns=Model), partial(hand.model, model)
        ),
        "blocking calls, one at a time": (
            partial(asyncio.to_thread, _blocking, fleet, seconds),
            partial(asyncio.to_thread, _blocking_by_hand, fleet.url, seconds),
        ),
    }


def _group_cases(fleet: Fleet, hand: ByHand, seconds: float) -> Cases:
    theirs = partial(hand.gather, _SMALL, _MEMBERS)
    ours: dict[str, Operation] = {
        "gather": partial(fleet.gather, "echo", "echo", _SMALL, returns=Words),
        "acknowledged broadcast": partial(fleet.broadcast, "news", _SMALL),
    }
    return {
        f"{name} to {_MEMBERS}, {label}": _rates(seconds, in_flight, operation, theirs)
        for name, operation in ours.items()
        for in_flight, label in ((1, "one at a time"), (64, "64 in flight"))
    }


async def _drain(items: AsyncIterator[object]) -> None:
    async for _ in items:
        pass


def _blocking(fleet: Fleet, seconds: float) -> float:
    with connect(fleet.url, fleet=fleet.name) as client:
        return _repeat(lambda: client.call("echo", "echo", _SMALL, returns=Words), seconds)


def _blocking_by_hand(url: str, seconds: float) -> float:
    thread = LoopThread("by-hand")
    connection = thread.submit(nats.connect(url)).result()
    try:
        hand = ByHand(connection)
        return _repeat(lambda: thread.submit(hand.call("hand.echo", _SMALL)).result(), seconds)
    finally:
        thread.submit(connection.close()).result()
        thread.stop()


def _repeat(operation: Callable[[], object], seconds: float) -> float:
    began, done = perf_counter(), 0
    while (took := perf_counter() - began) < seconds:
        operation()
        done += 1
    return done / took
