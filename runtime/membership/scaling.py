"""Requests to running launchers: scale a role, restart it, or drain one member."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from covey.protocol import ConfigError, LaunchError, UnknownTarget
from covey.protocol.limits import MAX_REPLICAS
from covey.runtime.bus.connection import Unanswered
from covey.runtime.bus.transport import BusMessage
from covey.runtime.membership.node import Node

READY_WITHIN = 120.0
# Where every launcher of a fleet listens, whether or not it has a replica running.
LAUNCHERS = "launchers"
_POLL_EVERY, _LOST_AFTER = 0.15, 5.0

Report = Callable[[str], object]


class Roster(Struct):
    """A launcher's roles, each with its replicas' ids."""

    launcher: str
    roles: dict[str, list[str]]


class ScalingRequest(Struct):
    """It is repeated until it is done, and the launcher deduplicates it by its id."""

    id: str
    kind: Literal["scale", "check", "restart", "drain"]
    target: str
    ready_within: float = READY_WITHIN
    replicas: int = 0
    steps_seen: int = 0
    force: bool = False


class Progress(Struct):
    steps: list[str]
    done: bool = False
    error: str = ""
    sequence: int = 0  # The launcher's view has reached this sequence.


def spread(counts: Mapping[str, int], total: int) -> dict[str, int]:
    """The counts that make up `total`: the emptiest gain, the fullest lose, and nothing moves."""
    shares = dict(counts)
    while missing := total - sum(shares.values()):
        launcher = (min if missing > 0 else max)(shares, key=shares.__getitem__)
        shares[launcher] += 1 if missing > 0 else -1
    return shares


class ScalingClient:
    """`report` gets a line for each step that a launcher takes."""

    def __init__(self, node: Node, report: Report | None) -> None:
        self._node, self._report = node, report or (lambda step: None)
        self._now = node.services.clock.monotonic

    async def scale(self, role: str, replicas: int, ready_within: float) -> None:
        if not isinstance(replicas, int) or not 0 <= replicas <= MAX_REPLICAS:
            raise ConfigError(
                f"A role cannot have {replicas!r} replicas. Give 0 to {MAX_REPLICAS}."
            )
        counts = {launcher: len(ids) for launcher, ids in (await self._running(role)).items()}
        for launcher, share in spread(counts, replicas).items():
            order = ScalingRequest(next(self._node.ids), "scale", role, ready_within, share)
            await self._send_until_done(launcher, order)

    async def restart(self, role: str, ready_within: float, *, force: bool) -> None:
        """Each launcher has its own copy of the code, and all are checked before any is rolled."""
        launchers = await self._running(role)
        for kind in ("check", "restart"):
            for launcher in launchers:
                order = ScalingRequest(next(self._node.ids), kind, role, ready_within, force=force)
                await self._send_until_done(launcher, order)

    async def drain(self, member: str) -> None:
        view = self._node.registry.view
        present = {m.id: m for m in view.ordered if m.state != "stopped"}
        if member in view.roles:
            ids = ", ".join(m.id for m in view.roles[member] if m.id in present) or "it has none"
            raise ConfigError(f"{member} is a role. Name a member ({ids}), or scale the role to 0.")
        if member not in view.members:
            raise UnknownTarget(member, present)
        if member in present:
            order = ScalingRequest(next(self._node.ids), "drain", member)
            await self._send_until_done(present[member].launcher, order)

    async def _running(self, role: str) -> dict[str, list[str]]:
        """The launchers that run a role, each with its replicas."""
        view, connection = self._node.registry.view, self._node.connection
        if role in view.members and role not in view.roles:
            raise ConfigError(f"{role} is one member. Name its role, {view.members[role].role}.")
        if role not in view.roles:
            raise UnknownTarget(role, view.roles)
        expected = {member.launcher: member for member in view.roles[role] if member.alive}
        found: dict[str, list[str]] = {}

        def answered(reply: BusMessage) -> None:
            with contextlib.suppress(msgspec.DecodeError):  # A "no responders" status is empty.
                roster = msgspec.json.decode(reply.data, type=Roster)
                if role in roster.roles:
                    found[roster.launcher] = roster.roles[role]

        inbox, give_up = connection.new_inbox(), self._now() + _LOST_AFTER
        replies = await connection.subscribe(inbox, answered)
        try:
            while not found or expected.keys() - found.keys():
                if self._now() > give_up:
                    silent = (m.id for launcher, m in expected.items() if launcher not in found)
                    raise _no_launcher(next(silent, role))
                connection.publish(self._node.subjects.control(LAUNCHERS, "roster"), reply=inbox)
                await asyncio.sleep(_POLL_EVERY)
        finally:
            await connection.unsubscribe(replies)
        return dict(sorted(found.items()))

    async def _send_until_done(self, launcher: str, order: ScalingRequest) -> None:
        heard, progress = self._now(), Progress([])
        while not progress.done:
            try:
                progress = await self._node.command(
                    launcher, "order", order, returns=Progress, timeout=2
                )
            except Unanswered:
                if self._now() > heard + _LOST_AFTER:
                    raise _no_launcher(order.target) from None
                await asyncio.sleep(_POLL_EVERY)
                continue
            heard = self._now()
            order.steps_seen += len(progress.steps)
            for step in progress.steps:
                self._report(step)
        if progress.error:
            raise LaunchError(progress.error)
        await self._node.registry.see(progress.sequence)


def _no_launcher(target: str) -> LaunchError:
    return LaunchError(
        f"No launcher answers for {target}. See `covey ps`, and start one with `covey up` or "
        "`covey run`."
    )
