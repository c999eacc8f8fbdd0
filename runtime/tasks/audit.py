"""Finds tasks that have lost their tickets, which a cluster can cause as it changes leaders."""

from covey.runtime.tasks.depot import Depot
from covey.runtime.tasks.ledger import Records
from covey.runtime.tasks.tickets import standing


class Auditor:
    """A task that is ready at two audits in a row, with its queue empty, gets a new ticket."""

    def __init__(self, depot: Depot, role: str) -> None:
        self._depot, self._role = depot, role
        self._revision = 0
        self._due: dict[str, float] = {}  # for each page with unfinished tasks, the earliest
        self._waiting: Records = {}

    async def audit(self) -> None:
        depot, role = self._depot, self._role
        emptied = {
            method
            for method in depot.settings.queues.get(role, ())
            if not (await depot.queue.ensure_consumer(role, method))["num_pending"]
        }
        waiting = await self._ready(emptied) if emptied else {}
        stranded = {id: record for id, record in waiting.items() if self._waiting.get(id) == record}
        await depot.queue.post(stranded, now=depot.now())
        self._waiting = waiting

    async def _ready(self, methods: set[str]) -> Records:
        depot, ready = self._depot, Records()
        async for page, records in depot.ledger.scan(after=self._revision):
            self._revision = page.revision
            self._note(page.key, records)
        for key in [key for key, due in self._due.items() if due <= depot.now()]:
            view, now = depot.node.registry.view, depot.now()
            for id, record in self._note(key, await depot.ledger.page(key)).items():
                found = standing(record, record.turn, view, now=now)
                if found == "ready" and record.method in methods:
                    ready[id] = record
        return ready

    def _note(self, key: str, records: Records) -> Records:
        """Returns the role's unfinished tasks."""
        ours = {id: r for id, r in records.items() if r.role == self._role and not r.finished}
        if ours:
            self._due[key] = min(record.due for record in ours.values())
        else:
            self._due.pop(key, None)
        return ours
