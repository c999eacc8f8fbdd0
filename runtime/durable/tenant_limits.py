"""A role's caps on each tenant, which hold across the fleet."""

from collections.abc import Callable
from typing import NamedTuple

from covey.protocol import Member
from covey.runtime.core.waiting import persistently
from covey.runtime.durable.leases import Leases
from covey.runtime.durable.limiter import Limiter, Shared
from covey.runtime.durable.rate_window import Reservation
from covey.runtime.durable.records import Lease
from covey.runtime.durable.storage import WorkStorage


class _Caps(NamedTuple):
    concurrency: int | None
    requests: int | None
    per: float


class TenantLimits:
    """An attempt holds a reservation from before its lease until its outcome is stored."""

    def __init__(self, storage: WorkStorage, me: Callable[[], Member]) -> None:
        self._storage, self._me, node = storage, me, storage.node
        store = node.stores.get("tenants", format=1, history=False)
        self._shared = Shared(store, "", Leases(node), node.services)
        self._limiter: Limiter | None = None

    def applies_to(self, tenant: str) -> bool:
        return bool(tenant and (self._me().tenant_concurrency or self._me().tenant_rate))

    async def reserve(self, tenant: str, count: int) -> tuple[list[str], float]:
        """Up to `count` reservations and, if they are fewer, the seconds until there is another."""
        me = self._me()
        if not self._limiter:
            caps = _Caps(me.tenant_concurrency, *(me.tenant_rate or (None, 0.0)))
            self._limiter = Limiter(caps, self._shared)
        ids = [next(self._storage.node.ids) for _ in range(count)]
        return await persistently(self._limiter.try_acquire, self._key(tenant), ids, self._is_lost)

    async def release(self, tenant: str, ids: list[str], *, used: bool) -> None:
        if ids and self._limiter:
            await persistently(self._limiter.give_back, self._key(tenant), ids, used)

    def _key(self, tenant: str) -> str:
        return f"{self._me().role}.{tenant}"

    def _is_lost(self, held: Reservation) -> bool:
        lease = Lease(held.process, held.incarnation, held.sequence, "", held.began, False)
        return lease.is_lost(self._storage.node.registry.view, now=self._storage.now())
