"""Actors under test. Each turn leaves its value three times: itself, by a send, and by a timer."""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Awaitable, Callable

from msgspec import Struct

from covey.runtime import Agent, Context, Fleet

_KEYS, _BURST = 4, 3
_WAYS = ("turn", "send", "timer")
# With this many retries, bad luck cannot explain a send that never arrives.
_RETRIES = 1000


class Account(Struct):
    marks: list[tuple[str, str, str]] = []  # Each has its way, its work's name and its value.


def add_accounts(agent: Agent, perform: Callable[[str], Awaitable[str]]) -> None:
    """Give a role actors beside its other work, so that the same faults strike both."""
    accounts = Agent(agent.role, actor=Account)

    @accounts.handler
    async def deposit(name: str, ctx: Context[Account]) -> str:
        value = await perform(name)
        ctx.actor.marks.append(("turn", name, value))
        ctx.set_timer(name, ("timer", name, value), after=_lot(name) % 3, method="mark")
        mark = "send", name, value
        ctx.send(agent.role, "mark", mark, key=_key(name), retries=_RETRIES, backoff=0.01)
        return value

    @accounts.handler
    async def mark(mark: tuple[str, str, str], ctx: Context[Account]) -> None:
        ctx.actor.marks.append(mark)

    agent.actor = Account
    agent.handlers |= accounts.handlers


def burst(name: str) -> tuple[str, list[str]]:
    """A key, and the names of calls to make on it at once. They must commit in this order."""
    return _key(name), [f"{name}.{index}" for index in range(_BURST)]


async def read_accounts(fleet: Fleet, role: str, *, within: float) -> dict[str, str]:
    """Each turn's value, if it was left once in each way and in order. Otherwise all that was."""
    give_up = fleet.services.clock.monotonic() + within
    while True:
        marks = defaultdict[str, list[tuple[str, str]]](list)
        latest: dict[str, str] = {}
        for key in [actor.key async for actor in fleet.actors.list(role)]:
            for way, name, value in (
                await fleet.actors.get(role, key, returns=Account)
            ).state.marks:
                marks[name].append((way, value))
                if way == "turn":
                    if latest.get(group := name.rpartition(".")[0], "") > name:
                        marks[name].append((way, "late"))
                    latest[group] = name
        whole = {name: left for name, left in marks.items() if len(dict(left)) == len(_WAYS)}
        if len(whole) == len(marks) or fleet.services.clock.monotonic() > give_up:
            return {name: _summary([value for _, value in left]) for name, left in whole.items()}
        await asyncio.sleep(0.5)


def _summary(values: list[str]) -> str:
    return values[0] if values == values[:1] * len(_WAYS) else " ".join(values)


def _key(name: str) -> str:
    return f"account-{_lot(name) % _KEYS}"


def _lot(name: str) -> int:
    return zlib.crc32(name.encode())
