"""Broadcasts and gathers, from choosing the members to reading their answers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NewType

from msgspec import Raw

from covey.protocol import CallTimeout, Envelope, Member, check_name, decoder
from covey.protocol.limits import MIB
from covey.protocol.members import REDUCER, TOPIC
from covey.protocol.payloads import encode_for_bus
from covey.runtime.calls.call import seconds
from covey.runtime.calls.gathered import Gathered, absentees
from covey.runtime.calls.partial_results import batches
from covey.runtime.calls.scatter import Scatter
from covey.runtime.membership.demand import until_served
from covey.runtime.membership.node import Node

_MERGE_BYTES = 16 * MIB
_MERGE_TIME = 30.0
# Read as `Raw` itself, a result is for outsiders, and loses its time zones and its arrays' marks.
_Merged = NewType("_Merged", Raw)


class Collectives:
    """`call` makes one ordinary call, which merges the answers that no relay has merged."""

    def __init__(self, node: Node, scatter: Scatter, call: Callable[..., Awaitable[Any]]) -> None:
        self._node, self._scatter, self._call = node, scatter, call
        self._registry, self._clock = node.registry, node.services.clock

    async def broadcast(self, topic: str, payload: Any, timeout: float | None) -> list[str]:
        method = TOPIC + check_name(topic, "topic")
        members = [m for m in self._registry.view.alive if m.state == "ready" and m.offers(method)]
        request = self._request(method, payload)
        request.type = "broadcast"
        origin = await self._scatter.run(request, members, timeout)
        missing = absentees(origin)
        if failures := [error for id, error in missing.items() if id not in origin.lost]:
            raise failures[0]
        return [member.id for member in members if member.id not in missing]

    async def gather(
        self,
        target: str,
        method: str,
        payload: Any,
        reduce: str,
        returns: Any,
        timeout: float | None,
    ) -> Gathered:
        monotonic = self._clock.monotonic
        read, request, began = decoder(returns), self._request(method, payload), monotonic()
        members = await self.workers(target, method, timeout)
        if reduce:
            self._registry.view.workers(target, REDUCER + check_name(reduce, "reducer"))
            request.reduce = f"{members[0].role}.{reduce}"
        request.action = "gather"
        left = None if timeout is None else timeout - (monotonic() - began)
        origin = await self._scatter.run(request, members, left)
        missing = absentees(origin)
        pieces = [piece for piece in origin.results.pieces if not piece.failed]
        contributors = tuple(member.id for member in members if member.id not in missing)
        if not reduce:
            values = {piece.members[0]: piece.value for piece in pieces}
            return Gathered(
                {id: read(values[id]) for id in contributors}, None, contributors, missing
            )
        merged = [piece.value for piece in pieces]
        while len(merged) > 1:
            patience = max(origin.deadline - monotonic(), _MERGE_TIME)
            merged = [
                await self._call(
                    members[0].role, REDUCER + reduce, batch, returns=_Merged, timeout=patience
                )
                for batch in batches(merged, _MERGE_BYTES)
            ]
        return Gathered({}, read(merged[0]) if merged else None, contributors, missing)

    async def workers(self, target: str, method: str, timeout: float | None) -> list[Member]:
        """The replicas that can be given `method`, once there is at least one."""
        patience = seconds(timeout)
        if members := self._registry.view.workers(target, method):
            return members
        try:
            async with asyncio.timeout(patience):
                await until_served(self._node, target, lambda view: view.workers(target, method))
        except TimeoutError:
            raise CallTimeout(f"{target} had no replica ready in time. Start one.") from None
        return self._registry.view.workers(target, method)

    def _request(self, method: str, payload: Any) -> Envelope:
        data = Raw(encode_for_bus(payload))
        return Envelope(
            self._node.me, "*", "request", data, self._clock.wall(), next(self._node.ids), method
        )
