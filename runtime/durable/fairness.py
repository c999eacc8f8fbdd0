"""Whose work gets the next free slot. No I/O.

The highest priority goes first, but one slot in `AGING` goes to the lower priority that has waited
longest. Within a priority, tenants take turns (round robin), however much each has queued.
"""

from collections import OrderedDict
from typing import NamedTuple

from covey.runtime.durable.tickets import FIRST

AGING = 16


class Flow(NamedTuple):
    """The work in one lane that has one priority and tenant. The tenant is a subject's token."""

    lane: str
    priority: int = 0
    tenant: str = ""

    @property
    def method(self) -> str:
        return self.lane.removesuffix(FIRST)

    @property
    def is_plain(self) -> bool:
        return not (self.priority or self.tenant)


class _Rotation(OrderedDict[str, dict[Flow, None]]):
    """The flows of each tenant of one priority."""

    served: str | None = None

    def turn(self) -> dict[Flow, None]:
        """Whoever was served last goes to the back only now, and so behind any newcomer."""
        if self.served is not None and self.served in self:
            self.move_to_end(self.served)
        self.served = next(iter(self))
        return self[self.served]


class FairQueue:
    """The flows that have work waiting. It keeps nothing of those that have none."""

    def __init__(self) -> None:
        # Priorities are kept in the order in which they were last served.
        self._levels: dict[int, _Rotation] = {}
        self._since_aged = 0

    def __bool__(self) -> bool:
        return bool(self._levels)

    def add(self, flow: Flow) -> None:
        tenants = self._levels.setdefault(flow.priority, _Rotation())
        tenants.setdefault(flow.tenant, {})[flow] = None

    def discard(self, flow: Flow) -> None:
        tenants = self._levels.get(flow.priority)
        if tenants and flow in (flows := tenants.get(flow.tenant, {})):
            del flows[flow]
            if not flows:
                del tenants[flow.tenant]
            if not tenants:
                del self._levels[flow.priority]

    def pick(self) -> Flow:
        """Who gets one slot. A tenant's retries go before its backlog, and methods take turns."""
        priority = max(self._levels)
        self._since_aged += len(self._levels) > 1
        if self._since_aged >= AGING:
            priority = next(lower for lower in self._levels if lower != priority)
            self._since_aged = 0
        tenants = self._levels[priority] = self._levels.pop(priority)
        flows = tenants.turn()
        flow = min(flows, key=lambda flow: not flow.lane.endswith(FIRST))
        flows[flow] = flows.pop(flow)
        return flow
