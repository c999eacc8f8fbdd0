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
_KEPT_IN_A_SOAK = 600

Mark = tuple[str, str, str]  # its way, its work's name and its value


class Account(Struct):
    marks: list[Mark] = []


def add_accounts(
    agent: Agent, perform: Callable[[str], Awaitable[str]], *, forget: bool = False
) -> None:
    """Give a role actors beside its other work, so that the same faults strike both."""
    accounts = Agent(agent.role, actor=Account)

    @accounts.handler
    async def deposit(name: str, ctx: Context[Account]) -> str:
        value = await perform(name)
        ctx.actor.marks.append(("turn", name, value))
        if forget:
            del ctx.actor.marks[:-_KEPT_IN_A_SOAK]
        ctx.set_timer(name, ("timer", name, value), after=_lot(name) % 3, method="mark")
        mark = "send", name, value
        ctx.send(agent.role, "mark", mark, key=_key(name), retries=_RETRIES, backoff=0.01)
        return value

    @accounts.handler
    async def mark(mark: Mark, ctx: Context[Account]) -> None:
        ctx.actor.marks.append(mark)

    @accounts.handler(read_only=True)
    async def statement(name: str, ctx: Context[Account]) -> list[Mark]:
        prefix = _burst_of(name)
        return [mark for mark in ctx.actor.marks if mark[1].startswith(prefix)]

    agent.actor = Account
    agent.handlers |= accounts.handlers


def burst(name: str) -> tuple[str, list[str]]:
    """A key, and the names of calls to make on it at once. They must commit in this order."""
    return _key(name), [f"{name}.{index}" for index in range(_BURST)]


async def deposit(fleet: Fleet, role: str, name: str, *, key: str) -> str:
    """Take a turn, and wait for its send and its timer. Returns its value, if they left that."""
    value, marks = await fleet.call(role, "deposit", name, key=key), list[Mark]()
    while not (left := _whole(marks).get(name)):
        await asyncio.sleep(0.5)
        marks = []
        for account in {key, _key(name)}:
            marks += await fleet.call(role, "statement", name, key=account, returns=list[Mark])
    return left if left == value else f"{value} {left}"


async def read_accounts(fleet: Fleet, role: str, *, within: float) -> dict[str, str]:
    """What each turn left, once all their sends and timers have arrived or the time is up."""
    give_up = fleet.services.clock.monotonic() + within
    while True:
        marks = []
        for key in [actor.key async for actor in fleet.actors.list(role)]:
            marks += (await fleet.actors.get(role, key, returns=Account)).state.marks
        is_settled = len(whole := _whole(marks)) == len({name for _, name, _ in marks})
        if is_settled or fleet.services.clock.monotonic() > give_up:
            return whole
        await asyncio.sleep(0.5)


def _whole(marks: list[Mark]) -> dict[str, str]:
    """Each turn's value, if it was left once in each way and in order. Otherwise all that was."""
    left, latest = defaultdict[str, list[tuple[str, str]]](list), dict[str, str]()
    for way, name, value in marks:
        left[name].append((way, value))
        if way == "turn":
            if latest.get(_burst_of(name), "") > name:
                left[name].append((way, "late"))
            latest[_burst_of(name)] = name
    whole = {name: pairs for name, pairs in left.items() if len(dict(pairs)) == len(_WAYS)}
    return {name: _summary([value for _, value in pairs]) for name, pairs in whole.items()}


def _burst_of(name: str) -> str:
    return name.rpartition(".")[0] + "."


def _summary(values: list[str]) -> str:
    return values[0] if values == values[:1] * len(_WAYS) else " ".join(values)


def _key(name: str) -> str:
    return f"account-{_lot(name) % _KEYS}"


def _lot(name: str) -> int:
    return zlib.crc32(name.encode())
