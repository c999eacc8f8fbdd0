"""Finds tasks that have lost their tickets, which a cluster can cause as it changes leaders."""

from covey.protocol.members import TURN
from covey.runtime.durable.keyed_records import index_pattern
from covey.runtime.durable.pages import Records
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.durable.tickets import FIRST, standing


class Auditor:
    """A task that is ready at two audits in a row, with its queue empty, gets a new ticket."""

    def __init__(self, storage: WorkStorage, role: str) -> None:
        self._storage, self._role = storage, role
        self._revision = 0
        self._due: dict[str, float] = {}  # for each page with unfinished tasks, the earliest
        self._waiting: Records = {}

    async def audit(self) -> None:
        storage, role = self._storage, self._role
        emptied = {
            method
            for method in storage.settings.queues.get(role, ())
            if not (await storage.queue.ensure_consumer(role, method))["num_pending"]
            and not (await storage.queue.ensure_consumer(role, method + FIRST))["num_pending"]
        }
        emptied -= {flow.method for flow in await storage.queue.flows(role)}
        keyed = {method for method in emptied if method.startswith(TURN)}
        waiting = await self._ready(emptied) if emptied - keyed else {}
        for method in sorted(keyed):
            waiting |= await self._ready_keyed(method.removeprefix(TURN))
        stranded = {id: record for id, record in waiting.items() if self._waiting.get(id) == record}
        await storage.queue.post(stranded, now=storage.now())
        self._waiting = waiting

    async def _ready_keyed(self, kind: str) -> Records:
        storage, ready = self._storage, Records()
        await storage.open_keyed()
        pattern = index_pattern(kind, role=self._role, state="running", phase="queued")
        async for records in storage.keyed.indexed(pattern):
            ready |= {id: record for id, record in records.items() if record.due <= storage.now()}
        return ready

    async def _ready(self, methods: set[str]) -> Records:
        storage, ready = self._storage, Records()
        async for page, records in storage.table.scan(after=self._revision):
            self._revision = page.revision
            self._note(page.key, records)
        for key in [key for key, due in self._due.items() if due <= storage.now()]:
            view, now = storage.node.registry.view, storage.now()
            for id, record in self._note(key, await storage.table.page(key)).items():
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
