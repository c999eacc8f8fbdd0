"""Callers tell launchers of the calls that wait for a replica, which no replica knows of."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct

from covey.protocol import CoveyError
from covey.runtime.membership.node import Node
from covey.runtime.membership.scaling import LAUNCHERS
from covey.runtime.membership.view import View

# A report is repeated this often for as long as it is true.
REPORT_EVERY = 1.0


class WaitingCalls(Struct):
    caller: str
    roles: dict[str, int]


class RoleDemand(Struct):
    """A role that scales with its work: its range over all launchers, and its demand in slots."""

    role: str
    min: int
    max: int
    demand: float


async def ask_demand(command: Callable[..., Awaitable[Any]]) -> list[RoleDemand]:
    """Whichever launcher answers first speaks for all. `command` is `Node.command`."""
    with contextlib.suppress(CoveyError):
        return list(await command(LAUNCHERS, "demand", returns=list[RoleDemand]))
    return []


async def sleeping_roles(command: Callable[..., Awaitable[Any]], view: View) -> set[str]:
    """The roles that autoscaling has taken to zero, and that work would wake."""
    idle = {role for role, some in view.roles.items() if all(m.state == "stopped" for m in some)}
    scaled = await ask_demand(command) if idle else []
    return {each.role for each in scaled if each.role in idle and not each.min and each.max}


def report_waiting(node: Node, caller: str, roles: dict[str, int]) -> None:
    """A report replaces the last one from the same `caller`."""
    if roles and node.connection.connected:
        data = msgspec.json.encode(WaitingCalls(caller, roles))
        node.connection.publish(node.subjects.control(LAUNCHERS, "waiting"), data)


async def until_served(node: Node, role: str, condition: Callable[[View], object]) -> None:
    """Wait until `condition` is true of the view, and meanwhile ask for a replica of `role`."""
    if condition(node.registry.view):
        return
    timer: asyncio.TimerHandle

    def report() -> None:
        nonlocal timer
        report_waiting(node, f"{node.me} {role}", {role: 1})
        timer = node.services.later(REPORT_EVERY, report)

    timer = node.services.later(0, report)
    try:
        await node.registry.until(condition)
    finally:
        timer.cancel()
